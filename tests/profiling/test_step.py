import json
import weakref

import profiling_models
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gpucast import GpucastError
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.profiling.case import Case
from gpucast.profiling.measure import cpu_peak_bytes, measure
from gpucast.profiling.step import ModelStep
from gpucast.profiling.target import Target
from gpucast.workload import Workload

NET = Recipe(model=f"{profiling_models.__file__}:net")
WEIGHT_BYTES = 4 * (64 * 64 + 64 + 64 * 10 + 10)


@pytest.fixture(autouse=True)
def restored_switches():
    with torch.backends.cudnn.flags(enabled=True), torch.random.fork_rng(devices=[]):
        yield
    torch.backends.cuda.matmul.allow_tf32 = False


def run_once(recipe=NET, **options):
    """The phases of one step, and each layer's module and output."""
    phases, layers = [], []
    step = ModelStep(Case(recipe, Workload(**options)), [torch.device("cpu")])
    with torch.nn.modules.module.register_module_forward_hook(lambda module, _, out: layers.append((module, out))):
        step(phases.append)
    return phases, layers


@pytest.mark.parametrize(
    ("precision", "weights", "outputs", "tf32"),
    [
        ("fp32", torch.float32, torch.float32, (False, True)),
        ("fp32-strict", torch.float32, torch.float32, (False, False)),
        ("tf32", torch.float32, torch.float32, (True, True)),
        ("fp16", torch.float16, torch.float16, (False, True)),
        ("bf16", torch.bfloat16, torch.bfloat16, (False, True)),
        ("amp-bf16", torch.float32, torch.bfloat16, (False, True)),
    ],
)
def test_each_precision_runs_as_documented(precision, weights, outputs, tf32):
    phases, [(layer, output), *_] = run_once(precision=precision, batch=3)
    assert (layer.weight.dtype, output.dtype, output.shape) == (weights, outputs, (3, 64))
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == tf32
    assert (phases, layer.training, output.requires_grad) == (["forward"], False, False)


def test_training_accumulates_then_steps_and_clears_the_gradients():
    phases, [(layer, _), *_] = run_once(mode="train", accumulate=2)
    assert phases == ["forward", "backward", "forward", "backward", "optimizer"]
    assert layer.training
    assert layer.weight.grad is None
    _, [(untrained, _), *_] = run_once(mode="train", optimizer="none")
    assert not torch.equal(layer.weight, untrained.weight)


def factory(name, **config):
    return Recipe(model=f"{profiling_models.__file__}:{name}", config=json.dumps(config))


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd"])
@pytest.mark.parametrize("precision", ["fp16", "amp-fp16"])
def test_every_step_in_float16_runs_the_optimizer_and_leaves_finite_weights(precision, optimizer):
    workload = Workload(mode="train", precision=precision, optimizer=optimizer, batch=2)
    step = ModelStep(Case(factory("amplified", gain=100), workload), [torch.device("cpu")])
    stepped = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
        for _ in range(20):
            step(lambda _: None)
    step.check_finite()
    assert len(stepped) == 20
    assert all(weight.isfinite().all() for weight in stepped[0].param_groups[0]["params"])


@pytest.mark.parametrize(
    ("options", "config", "words"),
    [
        ({"precision": "fp16"}, {"gain": 1e9}, "weights of 0.weight are not finite"),
        ({"precision": "fp32"}, {"gain": 1e39, "after": 4}, "weights of 0.weight are not finite"),
        ({"precision": "amp-fp16"}, {"gain": 1e39}, "not finite at any loss scale"),
        ({"precision": "amp-fp16"}, {"gain": 1e9, "after": 5}, "skipped the optimizer"),
    ],
)
def test_a_step_that_overflows_gives_no_time(options, config, words):
    with pytest.raises(GpucastError, match=words):
        measure(Case(factory("amplified", **config), Workload(mode="train", **options)), Target(kind="cpu"), 0.001)


@pytest.mark.parametrize(
    ("recipe", "precision", "dtypes"),
    [
        (factory("in_half"), "fp32", [torch.float32] * 2),
        (factory("adapted", casts=True), "bf16", [torch.bfloat16, torch.float32]),
        (factory("adapted", casts=False), "bf16", [torch.bfloat16] * 2),
        (factory("lit", with_labels=True), "fp32", [torch.float32] * 2),
        (factory("lit", with_labels=False), "fp32", [torch.float32]),
    ],
    ids=["cast up", "own dtypes", "fails in its own dtypes", "training_step", "training_step fails"],
)
def test_a_users_module_runs_the_layers_that_predict_prices_in_their_dtypes(recipe, precision, dtypes):
    options = {"mode": "train", "precision": precision, "batch": 8}
    _, layers = run_once(recipe, **options)
    assert [output.dtype for layer, output in layers if isinstance(layer, torch.nn.Linear)] == dtypes
    graph = build_graph(recipe, Workload(**options))
    kernels = [graph.kernels[node.kernel] for node in graph.nodes]
    priced = [kernel.dtype for kernel in kernels if kernel.kind == "matmul" and kernel.phase == "forward"]
    assert [getattr(torch, dtype) for dtype in priced] == dtypes


def test_lazy_layers_take_the_precision():
    _, [(layer, _)] = run_once(factory("lazy"), mode="train", precision="bf16", channels_last=True)
    assert layer.weight.dtype == torch.bfloat16


def test_the_output_is_held_through_the_backward_pass_as_predict_assumes():
    step = ModelStep(Case(NET, Workload(mode="train")), [torch.device("cpu")])
    outputs, held = [], {}
    with torch.nn.modules.module.register_module_forward_hook(lambda *call: outputs.append(weakref.ref(call[2]))):
        step(lambda phase: held.update({phase: outputs[-1]() is not None}))
    assert held == {"forward": True, "backward": True, "optimizer": False}


def test_channels_last_reaches_the_convolutions():
    _, [(_, output), *_] = run_once(Recipe(model="torchvision:squeezenet1_1", size=32), channels_last=True)
    assert output.stride(1) == 1


def test_the_peak_counts_a_storage_once_and_only_while_it_lives():
    kept = torch.zeros(100)

    def step():
        for _ in range(5):
            torch.zeros(1000).view(10, 100).add_(kept).sum()

    assert cpu_peak_bytes(step, [kept, kept[:5]]) == 4 * (100 + 1000 + 1)


@pytest.mark.parametrize(("optimizer", "copies"), [("none", 2), ("sgd", 3), ("adamw", 4)])
def test_peak_memory_holds_weights_gradients_and_optimizer_state(optimizer, copies):
    outcome = measure(Case(NET, Workload(mode="train", optimizer=optimizer)), Target(kind="cpu"), 0.001)
    temporaries = 2 * 64 * 64 * 4 if optimizer == "adamw" else 0  # the root and the quotient of the largest weight
    assert outcome.peak_allocated_bytes == pytest.approx(copies * WEIGHT_BYTES + temporaries, rel=0.05)
