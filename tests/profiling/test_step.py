import profiling_models
import pytest
import torch

from gpucast.graph.recipe import Recipe
from gpucast.profiling.case import Case
from gpucast.profiling.measure import example_batch, measure
from gpucast.profiling.memory import cpu_peak_bytes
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


def test_channels_last_reaches_the_convolutions():
    _, [(_, output), *_] = run_once(Recipe(model="torchvision:squeezenet1_1", size=32), channels_last=True)
    assert output.stride(1) == 1


def test_a_factory_has_the_batch_of_its_example():
    assert example_batch(NET) == 8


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
