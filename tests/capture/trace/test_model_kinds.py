"""The kinds of model that people have, each against FLOPs worked out by hand or against its plain twin."""

import abc
import functools

import lightning
import pytest
import torch
import torch_geometric
import transformers
from graph_helpers import Function
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import gpucast
from gpucast import GpucastError

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.zeros(4, 64)
MLP_FLOPS = 2 * 4 * (64 * 128 + 128 * 32)


def predict(model, *args, **options):
    return gpucast.predict(model, args=args, gpu="A100", **options)


def says(prediction, words):
    return any(words in warning for warning in prediction.warnings)


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).eval()


def ring(nodes, hops):
    source = torch.arange(nodes).repeat(hops)
    return torch.stack([source, (source + torch.arange(1, hops + 1).repeat_interleave(nodes)) % nodes])


def test_inference_mode_hides_no_layer():
    def in_a_block(self, x):
        with torch.inference_mode():
            hidden = self.body(x)
        return self.head(hidden.clone())

    assert predict(Function(torch.inference_mode()(lambda self, x: self.body(x)), body=mlp()), X).flops == MLP_FLOPS
    trained = predict(Function(in_a_block, body=mlp(), head=nn.Linear(32, 2)), X, mode="train")
    assert trained.flops == MLP_FLOPS + 2 * 4 * 32 * 2


def compiled_in_place():
    model = mlp()
    model.compile()
    return model


def compiled_forward():
    model = mlp()
    model.forward = torch.compile(model.forward)
    return model


class CompiledMethod(nn.Sequential):
    @torch.compile(fullgraph=True)
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize(
    "build", [lambda: torch.compile(mlp()), compiled_in_place, compiled_forward, lambda: CompiledMethod(*mlp())]
)
def test_a_compiled_module_is_priced_as_compiled(build):
    wrapped, asked = predict(build(), X), predict(mlp(), X, compile=True)
    assert (wrapped.flops, wrapped.latency_ms) == (MLP_FLOPS, pytest.approx(asked.latency_ms))


@pytest.mark.parametrize(
    "save",
    [
        lambda model: torch.export.export(model, (X,)).module(),
        lambda model: torch.jit.freeze(torch.jit.script(model)),
        lambda model: torch.jit.freeze(torch.jit.trace(model, X)),
        lambda model: torch.jit.trace(model, X),
        torch.fx.symbolic_trace,
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_exported_and_frozen_modules_keep_their_work_and_weights(save, precision):
    saved, plain = (predict(model, X, precision=precision) for model in (save(mlp()), mlp()))
    assert (saved.flops, saved.parameters) == (MLP_FLOPS, 12_448)
    assert saved.memory_bytes["weights"] == plain.memory_bytes["weights"]


class Reader(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(16, 32, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_a_scripted_recurrent_model_trains(kind, gates):
    model = torch.jit.script(Reader(kind))
    p = predict(model, torch.zeros(4, 10, 16), mode="train")
    assert (p.flops, p.parameters) == (2 * 40 * gates * 32 * 48, gates * 32 * 50)
    assert model(torch.zeros(1, 2, 16)).device.type == "cpu"


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: x.is_cuda,
        lambda x: x.device.type == "cuda",
        lambda x: x.device.type != "cpu" and torch.zeros_like(x, device=x.device).is_cuda,
        lambda x: torch.cuda.is_available(),
        lambda x: isinstance(x, torch.cuda.FloatTensor),
    ],
)
def test_code_that_asks_for_a_gpu_finds_one(asks):
    model = Function(lambda self, x: self.body(self.extra(x) if asks(x) else x), extra=nn.Linear(64, 64), body=mlp())
    assert predict(model, X).flops == MLP_FLOPS + 2 * 4 * 64 * 64


def test_a_cuda_branch_that_cannot_be_traced_gives_way_to_the_other():
    def forward(self, x):
        if x.is_cuda:
            import a_cuda_extension  # noqa: F401
        return self.body(x)

    p = predict(Function(forward, body=mlp()), X)
    assert (p.flops, says(p, "a_cuda_extension")) == (MLP_FLOPS, True)


FloatTensor = torch.cuda.FloatTensor


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: torch.cuda.FloatTensor(len(x), 64).normal_(),
        lambda x: FloatTensor(x.size()).normal_(),
        lambda x: torch.cuda.LongTensor([1] * 64),
        lambda x: torch.randn(64).type(torch.cuda.FloatTensor),
        lambda x: torch.ones(64).long().type(x.type()),
        lambda x: torch.FloatTensor(64).uniform_().cuda(),
        lambda x: torch.hann_window(64, device="cuda"),
    ],
)
def test_every_way_to_make_a_cuda_tensor(noise):
    assert predict(Function(lambda self, x: self.body(x + noise(x)), body=mlp()), X).flops == MLP_FLOPS


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize(
    "attend",
    [
        flex_attention,
        torch.compile(flex_attention),
        functools.partial(flex_attention, score_mod=lambda score, b, h, q, k: score + q - k),
        lambda *qkv: flex_attention(*qkv, block_mask=create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 128, 128)),
    ],
)
def test_flex_attention_is_fused_attention(attend, mode):
    def forward(self, x):
        return attend(*self.qkv(x).view(len(x), 128, 3, 2, 16).permute(2, 0, 3, 1, 4))

    p = predict(Function(forward, qkv=nn.Linear(32, 96)), torch.zeros(2, 128, 32), mode=mode)
    assert (p.flops, says(p, "Flex attention")) == (2 * 256 * 32 * 96 + 4 * 4 * 128 * 128 * 16, True)


@pytest.mark.parametrize(("value", "layers"), [(1.0, 1), (-1.0, 2)])
def test_cond_takes_the_branch_of_the_example(value, layers):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.layer(x), lambda x: self.layer(self.layer(x)), (x,))

    model = Function(forward, layer=nn.Linear(16, 16))
    assert predict(model, torch.full((2, 16), value), mode="train").flops == layers * 2 * 2 * 16 * 16


def test_while_loop_runs_as_often_as_it_would():
    def forward(self, x):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, self.layer(x)), (torch.tensor(0), x))[1]

    assert predict(Function(forward, layer=nn.Linear(16, 16)), torch.ones(2, 16)).flops == 3 * 2 * 2 * 16 * 16


def test_a_custom_function_runs_under_vmap():
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda *_: None)

    assert predict(Function(lambda self, x: self.body(torch.vmap(Double.apply)(x)), body=mlp()), X).flops == MLP_FLOPS


def test_tensors_inside_a_graph_object_are_inputs():
    graph = torch_geometric.data.Data(x=torch.zeros(2000, 256), edge_index=ring(2000, 5))
    model = Function(lambda self, g: self.conv(g.x, g.edge_index), conv=torch_geometric.nn.SAGEConv(256, 8))
    p = predict(model, graph)
    assert (p.batch, p.flops) == (1, 2 * 2 * 2000 * 256 * 8)
    assert p.peak_allocated_bytes >= (2000 + 10_000) * 256 * 4  # the features and the messages
    three = predict(model, torch_geometric.data.Batch.from_data_list([graph] * 3), mode="train")
    assert (three.batch, three.flops) == (3, 3 * p.flops)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_container_of_a_class_made_at_run_time_is_cast_with_its_model(precision):
    graph = torch_geometric.data.Data(x=torch.zeros(200, 16), edge_index=ring(200, 5))
    record = abc.ABCMeta("Record", (), {"__module__": "abc"})()
    record.x, record.edge_index = torch.zeros(400, 16), ring(400, 5)
    model = Function(lambda self, g: self.conv(g.x, g.edge_index), conv=torch_geometric.nn.SAGEConv(16, 8))
    for container in (torch_geometric.data.Batch.from_data_list([graph] * 2), record):
        assert predict(model, container, precision=precision).flops == 2 * 2 * 400 * 16 * 8
        assert container.x.dtype == torch.float32


@pytest.mark.parametrize("kind", ["GCNConv", "GATConv", "SAGEConv"])
def test_lazy_graph_layers_get_their_width_and_stay_lazy(kind):
    lazy, sized = (getattr(torch_geometric.nn, kind)(width, 32) for width in (-1, 16))
    found, expected = (predict(conv, torch.zeros(100, 16), ring(100, 3), mode="train") for conv in (lazy, sized))
    assert (found.flops, found.parameters) == (expected.flops, sum(p.numel() for p in sized.parameters()))
    assert any(map(nn.parameter.is_lazy, lazy.parameters()))


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize(
    "multiply",
    [
        lambda self, a, h: torch.sparse.mm(a, h),
        lambda self, a, h: torch.spmm(a.t(), h),
        lambda self, a, h: self.rows @ h,
        lambda self, a, h: (a + a).to_sparse_csr() @ h,
        lambda self, a, h: torch.sparse_coo_tensor(a.indices(), a.values() * 2, a.shape).matmul(h),
    ],
)
def test_a_sparse_product_is_far_smaller_than_a_dense_one(multiply, mode):
    adjacency = torch.sparse_coo_tensor(ring(3000, 3), torch.ones(9000), (3000, 3000)).coalesce()
    model = Function(
        lambda self, x, a: multiply(self, a, self.mix(x)), mix=nn.Linear(16, 32), rows=adjacency.to_sparse_csr()
    )
    p = predict(model, torch.zeros(3000, 16), adjacency, mode=mode)
    assert (p.flops, p.parameters, says(p, "sparse product")) == (2 * 3000 * 16 * 32, 544, True)
    assert p.peak_allocated_bytes < 3000 * 3000 * 4 / 2


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_gradient_has_a_row_for_each_index(kind):
    table, ids = kind(10**6, 16, sparse=True, device="meta"), torch.zeros(256, 8, dtype=torch.long)
    plain, adam = (predict(table, ids, mode="train", optimizer=name) for name in ("sgd-plain", "adam"))
    assert (plain.parameters, plain.memory_bytes["weights"]) == (16 * 10**6, 64 * 10**6)
    assert 256 * 8 * 64 <= plain.peak_allocated_bytes - 64 * 10**6 < 10**6
    assert adam.memory_bytes["optimizer"] == 2 * 64 * 10**6
    assert (says(plain, "Sparse gradients"), says(predict(table, ids), "Sparse gradients")) == (True, False)


@pytest.mark.parametrize("layer", [nn.Linear(64, 64), nn.LSTM(64, 64, batch_first=True)])
def test_a_quantised_module_is_refused_by_name(layer):
    with pytest.raises(GpucastError, match="quantised"):
        predict(torch.ao.quantization.quantize_dynamic(nn.Sequential(layer)), torch.zeros(4, 2, 64))


def test_a_key_value_cache_is_attended_to_and_left_alone():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=100)).eval()
    with torch.no_grad():
        cache = model(torch.ones(2, 100, dtype=torch.long), use_cache=True).past_key_values
    token_flops = 2 * (2 * (4 * 64 * 64 + 3 * 64 * 128) + 64 * 100) + 2 * 4 * 101 * 64
    for batch in (2, 5):
        p = predict(model, torch.ones(2, 1, dtype=torch.long), kwargs={"past_key_values": cache}, batch=batch)
        assert p.flops == pytest.approx(batch * token_flops, rel=1e-3)  # the rest is the rotary angles
    assert (cache.get_seq_length(), cache.layers[0].keys.device.type) == (100, "cpu")


class Distil(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(64, 32), mlp().requires_grad_(False)
        self.example_input_array = X

    def forward(self, x):
        return self.student(x)

    def training_step(self, batch, index):
        x, labels = batch
        loss = functional.mse_loss(self(x), self.teacher(x)) + functional.cross_entropy(self(x), labels)
        self.log("loss", loss)
        return {"loss": loss}


def test_a_lightning_module_trains_by_its_training_step():
    student_flops, labels = 2 * 4 * 64 * 32, torch.zeros(4, dtype=torch.long)
    for args in [(X, labels), ((X, labels),), ([X, labels], 0)]:
        assert predict(Distil(), *args, mode="train").flops == 2 * student_flops + MLP_FLOPS
    without_labels = predict(Distil(), X, mode="train")
    assert (without_labels.flops, says(without_labels, "training_step fails")) == (student_flops, True)


def test_a_lightning_module_brings_its_own_example():
    assert predict(Distil()).flops == 2 * 4 * 64 * 32
    with pytest.raises(GpucastError, match="needs example inputs"):
        predict(mlp())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16"])
def test_float32_adapters_on_a_16_bit_base_keep_their_dtypes(precision):
    def forward(self, x):
        return self.base(x) + self.up(self.down(x.float())).to(x.dtype)

    base = nn.Linear(1024, 1024, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    model = Function(forward, base=base, down=nn.Linear(1024, 8, bias=False), up=nn.Linear(8, 1024, bias=False))
    p = predict(model, torch.zeros(4, 1024, dtype=torch.bfloat16), mode="train", precision=precision)
    assert p.memory_bytes["weights"] == 1024 * 1024 * 2 + 2 * 8 * 1024 * 4
    assert p.memory_bytes["optimizer"] == 2 * (2 * 8 * 1024 * 4)
