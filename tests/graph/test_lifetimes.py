import itertools

import pytest
import torch
import torchvision
from graph_helpers import Function, graph_of, kinds_of
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from gpucast.capture.trace.training import training_loss
from gpucast.graph.lifetimes import Lifetimes


def mlp(depth=4, activation=nn.ReLU, width=256):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), activation())))


def checkpointed(reentrant):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return Function(forward, stem=nn.Linear(256, 256), blocks=nn.ModuleList(mlp(3, nn.GELU) for _ in range(3)))


def tied():
    model = nn.Sequential(nn.Embedding(2000, 64), nn.LayerNorm(64), nn.Linear(64, 2000, bias=False))
    model[2].weight = model[0].weight
    return model


def explicit_attention(self, x):
    q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    return x + self.out(((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2))


def skip(self, x):
    high = self.first(x).relu()
    low = self.second(nn.functional.max_pool2d(high, 2))
    return self.last(torch.cat([nn.functional.interpolate(low, scale_factor=2), high], 1))


def pointwise(inputs, outputs):
    """Larger filters make the CPU unfold its input, which cuDNN does not."""
    return nn.Conv2d(inputs, outputs, 1, bias=False)


ROWS, IMAGES, TOKENS = (1024, 256), (8, 16, 32, 32), (4, 128, 64)
MODELS = {
    "mlp": (mlp, ROWS),
    "in_place": (lambda: mlp(activation=lambda: nn.ReLU(inplace=True)), ROWS),
    "mostly_weights": (lambda: mlp(2, nn.Tanh, 1024), (4, 1024)),
    "checkpointed": (lambda: checkpointed(False), ROWS),
    "reentrant": (lambda: checkpointed(True), ROWS),
    "tied": (tied, None),
    "attention": (lambda: Function(explicit_attention, qkv=nn.Linear(64, 192), out=nn.Linear(64, 64)), TOKENS),
    "decoder": (lambda: nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0), (128, 4, 64)),
    "skip": (lambda: Function(skip, first=pointwise(16, 32), second=pointwise(32, 32), last=pointwise(64, 8)), IMAGES),
    "normalised": (
        lambda: nn.Sequential(pointwise(16, 64), nn.BatchNorm2d(64), nn.SiLU(), pointwise(64, 64), nn.GroupNorm(4, 64)),
        IMAGES,
    ),
    "squeeze_excite": (lambda: nn.Sequential(pointwise(16, 64), torchvision.ops.SqueezeExcitation(64, 8)), IMAGES),
    "gated": (lambda: nn.Sequential(nn.Linear(256, 512), nn.GLU(), nn.Linear(256, 512), nn.GLU()), ROWS),
}


def real_peak_bytes(model, x, training):
    """The CPU allocator's peak during a step after the first, with what was allocated before it."""
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step():
        with torch.set_grad_enabled(training):
            output = model(x)
        if training:
            training_loss(output).backward()
            del output
            optimizer.step()
            optimizer.zero_grad()

    model.train(training)
    with torch.backends.mkldnn.flags(enabled=False):
        step()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    state = [value for each in optimizer.state.values() for value in each.values()]
    resident = sum(tensor.nbytes for tensor in (x, *model.parameters(), *model.buffers(), *state))
    return max(
        itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=resident)
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("name", MODELS)
def test_the_peak_is_within_five_percent_of_a_real_cpu_run(name, mode):
    build, shape = MODELS[name]
    model, x = build(), torch.rand(shape) if shape else torch.ones(4, 128, dtype=torch.long)
    predicted = Lifetimes(graph_of(model, x, mode=mode)).peak(len(x)).allocated_bytes
    assert predicted == pytest.approx(real_peak_bytes(model, x, mode == "train"), rel=0.05)


def test_the_breakdown_of_a_step_that_is_all_weights():
    weights = 1024 * 1024 * 4
    graph = graph_of(nn.Linear(1024, 1024, bias=False), torch.rand(1, 1024), mode="train")
    peak = Lifetimes(graph).peak(1)
    roles = {"weight": weights, "gradient": weights, "optimizer": 2 * weights, "input": 4096, "temporary": weights}
    assert peak.by_role == {**roles, "activation": 0, "autocast": 0}
    assert peak.allocated_bytes == 5 * weights + 4096


def test_each_allocation_is_rounded_to_the_allocators_block():
    assert Lifetimes(graph_of(nn.Linear(2, 2), torch.rand(1, 2))).peak(1).allocated_bytes == 4 * 512


def test_a_forward_pass_that_keeps_its_activations_and_gradients_that_stay():
    graph = graph_of(mlp(), torch.rand(2, 256), mode="train", scalable=True)
    layer_bytes = 4096 * 256 * 4
    forward = Lifetimes(graph, forward_only=True).peak(4096).by_role
    assert (forward["optimizer"], forward["gradient"]) == (0, 0)
    assert forward["activation"] + forward["temporary"] == pytest.approx(5 * layer_bytes, rel=0.01)
    resident = Lifetimes(graph, resident_gradients=True).peak(4096).by_role
    assert resident["gradient"] == resident["weight"] > Lifetimes(graph).peak(4096).by_role["gradient"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_runs_the_same_matmuls_again(reentrant):
    graph = graph_of(checkpointed(reentrant), torch.rand(ROWS), mode="train", precision="amp-bf16")
    assert kinds_of(graph, "backward")["matmul"] == 1 + 9 * 3
    assert {kernel.dtype for kernel in graph.kernels if kernel.kind == "matmul"} == {"bfloat16"}
