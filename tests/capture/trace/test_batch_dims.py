import pytest
import torch
import torch_geometric
import transformers
from graph_helpers import Function, graph_of, kernels_of
from torch import nn
from torch.nn import functional

import gpucast
from gpucast import GpucastError
from gpucast.graph.lifetimes import Lifetimes


def predict(model, *args, **options):
    return gpucast.predict(model, args=args, gpu="A100", **options)


def says(prediction, words):
    return any(words in warning for warning in prediction.warnings)


def encoder(batch_first):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first), 2).eval()


@pytest.mark.parametrize("steps", [50, 4])
@pytest.mark.parametrize("build", [lambda first: nn.LSTM(16, 32, batch_first=first), encoder])
def test_a_sequence_first_model_does_the_work_of_its_batch_first_twin(build, steps):
    assert predict(build(False), torch.zeros(steps, 4, 16)).batch == 4
    default = predict(build(False), torch.zeros(steps, 4, 16), batch=8, mode="train")
    first = predict(build(True), torch.zeros(4, steps, 16), batch=8, mode="train")
    assert default.flops == first.flops
    assert default.latency_ms == pytest.approx(first.latency_ms, rel=0.3)
    assert (says(default, "dimension 1"), says(first, "dimension")) == (True, False)


def test_tokens_are_followed_through_an_embedding_and_a_transpose():
    parts = {"embed": nn.Embedding(9, 16), "gru": nn.GRU(16, 32)}
    as_given = Function(lambda self, ids: self.gru(self.embed(ids)), **parts)
    turned = Function(lambda self, ids: self.gru(self.embed(ids).transpose(0, 1)), **parts)
    ids = torch.zeros(30, 4, dtype=torch.long)
    assert (predict(as_given, ids).batch, predict(turned, ids).batch) == (4, 30)
    assert not says(predict(turned, ids[:4]), "dimension")


def test_packed_sequences_and_loops_over_a_cell_show_their_batch_too():
    def packs(self, x, lengths):
        return self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths))[1][0]

    loops = Function(lambda self, x: torch.stack([self.cell(step) for step in x]), cell=nn.GRUCell(8, 8))
    x = torch.zeros(9, 3, 8)
    assert (
        predict(Function(packs, lstm=nn.LSTM(8, 8)), x, torch.tensor([9, 4, 2])).batch == predict(loops, x).batch == 3
    )


@pytest.mark.filterwarnings("ignore")
def test_sequence_first_layers_inside_torchscript_are_pointed_out():
    scripted = torch.jit.script(nn.TransformerEncoderLayer(16, 2, 32).eval())
    assert says(predict(scripted, torch.zeros(9, 3, 16)), "Dimension 0")


@pytest.mark.parametrize("batch", [4, 2])  # the second is also the number of layers
@pytest.mark.parametrize("first", [True, False])
def test_a_recurrent_state_is_resized_along_its_second_dimension(first, batch):
    x = torch.zeros(batch, 10, 16) if first else torch.zeros(10, batch, 16)
    state = torch.zeros(2, batch, 32), torch.zeros(2, batch, 32)
    p = predict(nn.LSTM(16, 32, 2, batch_first=first), x, state, batch=8)
    assert (p.flops, p.max_batch is None) == (2 * 80 * 128 * (48 + 64), False)


def test_masks_keep_their_own_layout():
    masks = {"mask": nn.Transformer.generate_square_subsequent_mask(6), "src_key_padding_mask": torch.zeros(6, 6)}
    two, nine = (predict(encoder(False), torch.zeros(6, 6, 16), kwargs=masks, batch=batch) for batch in (2, 9))
    assert nine.flops / two.flops == 9 / 2


@pytest.mark.parametrize(
    ("model", "x"), [(nn.LSTM(16, 32), torch.zeros(50, 16)), (nn.Conv2d(3, 8, 3), torch.zeros(3, 9, 9))]
)
def test_one_sample_without_a_batch_dimension(model, x):
    assert predict(model, x).batch == 1
    with pytest.raises(GpucastError, match="without a batch dimension"):
        predict(model, x, batch=2)


def test_the_user_can_name_the_batch_dimension():
    model, x = nn.Linear(16, 8), torch.zeros(50, 4, 16)
    assert predict(model, x, batch_dim=1).batch == 4
    assert predict(model, x, batch_dim=1, batch=8).flops == 2 * 50 * 8 * 16 * 8
    assert predict(nn.LSTM(16, 32), x, batch_dim=0).batch == 50
    with pytest.raises(GpucastError, match="batch_dim is 3"):
        predict(model, x, batch_dim=3)


def test_a_failure_after_resizing_names_the_dimension_that_was_taken():
    with pytest.raises(GpucastError, match=r"taken to be dimension 0.*batch_dim"):
        predict(Function(lambda _, x: x.view(50, -1, 4) * 2), torch.zeros(50, 4), batch=7)


def test_a_graph_is_not_stretched_like_a_batch():
    conv, inputs = torch_geometric.nn.SAGEConv(8, 8), (torch.zeros(50, 8), torch.zeros(2, 200, dtype=torch.long))
    assert predict(conv, *inputs).max_batch is None
    with pytest.raises(GpucastError, match="graph cannot be resized"):
        predict(conv, *inputs, batch=100)


def test_indices_that_keep_their_size_are_pointed_out():
    model = Function(lambda self, x, ids: x + self.table(ids).sum(0), table=nn.Embedding(9, 8))
    assert says(predict(model, torch.zeros(4, 8), torch.zeros(30, dtype=torch.long), batch=8), "shape 30 has no batch")


def gpt():
    def forward(self, ids, targets):
        batch, length = ids.shape
        assert ids.max() < 50
        x = self.tokens(ids) + self.places(torch.arange(length, device=ids.device))
        q, k, v = (part.view(batch, length, 2, 8).transpose(1, 2) for part in self.qkv(x).split(16, dim=2))
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape)
        loss = functional.cross_entropy(self.head(x).view(-1, 50), targets.view(-1), ignore_index=-1)
        self.last_loss = loss.item()
        return loss

    parts = {"tokens": nn.Embedding(50, 16), "places": nn.Embedding(12, 16), "qkv": nn.Linear(16, 48)}
    return Function(forward, **parts, head=nn.Linear(16, 50)), (IDS, IDS.clone()), {}


def translator():
    mask = nn.Transformer.generate_square_subsequent_mask(7)
    inputs = torch.rand(12, 3, 16), torch.rand(7, 3, 16)
    return nn.Transformer(16, 2, 1, 1, 32), inputs, {"tgt_mask": mask, "src_key_padding_mask": IDS == 0}


def from_transformers(name, **fields):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(name, vocab_size=50, **sizes, **fields)
    return transformers.AutoModel.from_config(config), (IDS,), {"attention_mask": torch.ones_like(IDS)}


def experts(dispatch):
    def forward(self, x):
        x = x.flatten(0, 1)
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        return dispatch(self.experts, x, weights, chosen)

    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
    return Function(forward, gate=nn.Linear(16, 4), experts=layers), (torch.randn(3, 12, 16),), {}


def by_index(layers, x, weights, chosen):
    result = torch.zeros_like(x)
    for index, layer in enumerate(layers):
        rows, ranks = torch.where(chosen == index)
        result.index_add_(0, rows, layer(x[rows]) * weights[rows, ranks, None])
    return result


def by_mask(layers, x, weights, chosen):
    result = torch.zeros_like(x)
    for index, layer in enumerate(layers):
        if (mask := (chosen == index).any(-1)).any():
            result[mask] += layer(x[mask]) * weights[mask].sum(-1, keepdim=True)
    return result


def by_sorting(layers, x, weights, chosen):
    counts = chosen.flatten().bincount(minlength=4).tolist()
    shares = x[chosen.flatten().argsort() // 2].split(counts)
    return torch.cat([layer(share) for layer, share in zip(layers, shares, strict=True)]) * weights.view(-1, 1)


IDS = torch.ones(3, 12, dtype=torch.long)
MIXTRAL = {"num_key_value_heads": 2, "num_local_experts": 4}


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize(
    "build",
    [
        gpt,
        translator,
        lambda: from_transformers("bert"),
        lambda: from_transformers("llama"),
        lambda: from_transformers("mixtral", **MIXTRAL),
        lambda: from_transformers("mixtral", **MIXTRAL, experts_implementation="eager"),
        lambda: experts(by_index),
        lambda: experts(by_mask),
        lambda: experts(by_sorting),
    ],
)
def test_transformers_and_mixtures_of_experts_get_a_graph_for_every_batch(build, mode):
    torch.manual_seed(0)
    model, args, kwargs = build()
    general = graph_of(model, *args, kwargs=kwargs, mode=mode, scalable=True)
    exact = graph_of(model.to("meta"), *args, kwargs=kwargs, mode=mode, batch=300)  # without weights, routing is even
    assert (general.only_batch, general.forward_flops(300)) == (None, exact.forward_flops(300))
    peaks = [Lifetimes(graph).peak(300).allocated_bytes for graph in (general, exact)]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.1)


def test_samples_with_too_few_tokens_for_the_experts_are_not_all_sent_to_the_same_ones():
    model, (x,), _ = experts(by_index)
    graph = graph_of(model.to("meta"), x.view(36, 1, 16), scalable=True)
    assert [k.gemm.m.at(36) for k in kernels_of(graph) if k.kind == "matmul"] == [36, 18, 18, 18, 18]


def test_a_size_that_counts_the_batch_is_not_taken_for_a_constant():
    model = Function(lambda self, x, keep: self.layer(x.new_ones(int(keep.sum()), 8)), layer=nn.Linear(8, 8))
    assert graph_of(model, torch.zeros(4, 8), torch.ones(4, dtype=torch.bool), scalable=True).only_batch == 4
