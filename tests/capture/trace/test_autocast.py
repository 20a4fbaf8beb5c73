import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of, kinds_of
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from gpucast import GpucastError
from gpucast.capture.trace.autocast import POLICIES

newest_only = pytest.mark.skipif(torch.__version__ < "2.14", reason="capture follows the autocast of PyTorch 2.14")


@newest_only
def test_the_lists_are_those_of_the_installed_pytorch():
    ours = {f"aten::{name}" for name in POLICIES if not name.startswith(("lstm.", "gru.", "rnn_tanh.", "rnn_relu."))}
    theirs = {
        name for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA") if "aten::" in name
    }
    inner = {"_cudnn_rnn", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "_scaled_dot_product_flash_attention"}
    assert ours == theirs - {f"aten::{name}" for name in inner}


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        if func.namespace == "aten" and not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.calls.append((str(func.overloadpacket), tuple(first.shape), str(first.dtype).removeprefix("torch.")))
        return result


def mixed(self, x):
    y = functional.conv2d(x, self.filters).relu()
    y = functional.interpolate(functional.group_norm(y, 2), scale_factor=2).flatten(2)
    y = functional.layer_norm(functional.linear(y, self.weight, self.bias), [16])
    scores = (y @ y.mT).softmax(-1)
    y = torch.einsum("bij,bjk->bik", scores, y)
    y = functional.linear(functional.gelu(y).pow(2), self.weight[:, :16]) + y.sum(-1, keepdim=True)
    return torch.addcmul(y @ self.weight[:, :16], y, y).mean(1), functional.linear(
        x.flatten(1)[:, :64], self.weight, self.bias
    ).exp()


@newest_only
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("precision", "dtype"), [("amp-fp16", torch.float16), ("amp-bf16", torch.bfloat16)])
def test_casts_and_dtypes_equal_cudas_own_autocast_on_fake_tensors(precision, dtype):
    def build(device):
        shapes = {"filters": (4, 3, 3, 3), "weight": (16, 64), "bias": (16,)}
        parts = {name: nn.Parameter(torch.empty(shape, device=device)) for name, shape in shapes.items()}
        return Function(mixed, **parts), torch.empty(2, 3, 6, 6, device=device)

    with FakeTensorMode(), torch.no_grad():
        model, x = build("cuda")
        before = torch.get_autocast_dtype("cuda")
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        torch.autocast_increment_nesting()
        try:
            with Log() as log:
                model(x)
        finally:
            torch.autocast_decrement_nesting()
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)
            torch.clear_autocast_cache()
    graph = graph_of(*build("meta"), precision=precision)
    assert sorted((k.op, k.outputs[0].shape, k.outputs[0].dtype) for k in kernels_of(graph)) == sorted(log.calls)


def test_a_weight_is_cast_once_and_its_gradient_cast_back_once():
    layer = nn.Linear(8, 8, bias=False)
    graph = graph_of(nn.Sequential(layer, layer, layer), torch.rand(2, 8), mode="train", precision="amp-bf16")
    casts = [
        (k.phase, k.outputs[0].dtype) for k in kernels_of(graph) if k.kind == "cast" and k.inputs[0].shape == (8, 8)
    ]
    assert casts == [("forward", "bfloat16"), ("backward", "float32")]
    assert [s.size_bytes.fixed for s in graph.storages if s.role == "autocast"] == [128]


@pytest.mark.parametrize("device", [lambda x: "cuda", lambda x: x.device.type])
def test_the_models_own_autocast_regions_hold(device):
    def forward(self, x):
        with torch.autocast(device(x), enabled=False):
            x = self.layer(x)
        with torch.autocast(device(x), dtype=torch.bfloat16):
            x = self.layer(x)
        return self.layer(x)

    graph = graph_of(Function(forward, layer=nn.Linear(8, 8)), torch.rand(2, 8), precision="amp-fp16")
    assert [k.dtype for k in kernels_of(graph) if k.kind == "matmul"] == ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16"), ("tf32", "float32")])
def test_a_cast_model_needs_no_casts(precision, dtype):
    graph = graph_of(
        nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.rand(2, 8), mode="train", precision=precision
    )
    assert kinds_of(graph)["cast"] == 0
    assert {k.dtype for k in kernels_of(graph)} == {dtype, "int64"}


def test_autocast_refuses_binary_cross_entropy_unless_the_model_leaves_it():
    def forward(self, x, outside):
        scores = self.layer(x).sigmoid()
        with torch.autocast("cuda", enabled=not outside):
            return functional.binary_cross_entropy(scores.float(), torch.ones_like(x))

    model, x = Function(forward, layer=nn.Linear(8, 8)), torch.rand(2, 8)
    with pytest.raises(GpucastError, match=r"autocast refuses binary_cross_entropy.*BCEWithLogitsLoss"):
        graph_of(model, x, False, precision="amp-bf16")
    assert kinds_of(graph_of(model, x, True, precision="amp-bf16"))["reduce"] == 1
