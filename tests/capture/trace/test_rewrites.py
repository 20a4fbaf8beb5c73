import pytest
import torch
from graph_helpers import Function, graph_of, kinds_of, ops_of
from torch import nn
from torch.nn.utils import rnn


@pytest.mark.parametrize(
    ("layer", "weights"),
    [
        (nn.LSTM(10, 20), 80 * 30),
        (nn.LSTM(10, 20, proj_size=5, bias=False), 80 * 15 + 100),
        (nn.GRU(10, 20, 2, bidirectional=True, batch_first=True), 2 * 60 * 30 + 2 * 60 * 60),
        (nn.RNN(10, 20, nonlinearity="relu"), 20 * 30),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "amp-fp16"])
def test_a_recurrent_layer_is_one_node_each_way(layer, weights, precision):
    graph = graph_of(layer, torch.rand(4, 7, 10), mode="train", precision=precision)
    assert graph.forward_flops(4) == 2 * 28 * weights
    assert kinds_of(graph)["recurrent"] == 2
    assert len(graph.gradients) == len(list(layer.parameters()))


def test_packed_sequences_count_their_real_steps():
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0]

    x, lengths = torch.rand(3, 7, 10), torch.tensor([2, 7, 4])
    model = Function(forward, gru=nn.GRU(10, 20))
    assert graph_of(model, x, lengths, mode="train").forward_flops(3) == 2 * 13 * 60 * 30
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    assert graph_of(model.gru, packed, scalable=True).forward_flops(3) == 2 * 13 * 60 * 30


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("masked", [False, True])
def test_encoder_layers_count_the_same_on_the_fast_path(mode, masked):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), 2)
    keywords = {"src_key_padding_mask": torch.zeros(3, 8, dtype=torch.bool)} if masked else {}
    graph = graph_of(model, torch.rand(3, 8, 32), kwargs=keywords, mode=mode)
    assert graph.forward_flops(3) == 2 * 2 * 3 * 8 * (4 * 32 * 32 + 2 * 8 * 32 + 2 * 32 * 48)
    assert ("_addmm_activation" in ops_of(graph)) == (mode == "infer")
    assert all(kernel.known for kernel in graph.kernels)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention_on_the_fast_path(need_weights):
    x, model = torch.rand(3, 8, 32), nn.MultiheadAttention(32, 2, batch_first=True)
    graph = graph_of(model, x, x, x, kwargs={"need_weights": need_weights})
    assert graph.forward_flops(3) == 2 * 3 * 8 * (4 * 32 * 32 + 2 * 8 * 32)
    assert kinds_of(graph)["attention"] == (not need_weights)


def test_dropout_and_rms_norm_are_fused():
    graph = graph_of(nn.Sequential(nn.RMSNorm(8), nn.Dropout(0.1)), torch.rand(2, 3, 8), mode="train")
    assert ops_of(graph, "forward")[:2] == ["_fused_rms_norm", "native_dropout"]
    assert ops_of(graph, "backward")[-2:] == ["native_dropout_backward", "_fused_rms_norm_backward"]
