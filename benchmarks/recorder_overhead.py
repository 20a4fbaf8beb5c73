"""How much does recording slow a real training run?

ResNet-18 trains on the CPU, with a phase around each load, step, forward, backward and update. Short recorded and
plain rounds alternate in ABBA order, so that a drift in the machine's speed cancels. In a plain round the code marks
no phases and the sampler is suspended. The recorder's CPU time is also counted directly, which noise hardly touches.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import psutil
import torch
import torchvision
from scipy import stats

import gpucast

Marker = Callable[[str], AbstractContextManager]


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: int, phase: Marker) -> float:
    start_s = time.perf_counter()
    for _ in range(steps):
        with phase("load"):
            images, labels = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
        with phase("step"):
            with phase("forward"):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            with phase("backward"):
                loss.backward()
            with phase("update"):
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
    return time.perf_counter() - start_s


def direct_cost(model: torch.nn.Module, optimizer: torch.optim.Optimizer, sampler: psutil.Process) -> str:
    marking_s = 0.0

    @contextmanager
    def timed_phase(name: str) -> Iterator[None]:
        nonlocal marking_s
        marking_s -= time.thread_time()
        with gpucast.phase(name):
            marking_s += time.thread_time()
            yield
            marking_s -= time.thread_time()
        marking_s += time.thread_time()

    sampler_before_s = sum(sampler.cpu_times()[:2])
    seconds = train(model, optimizer, 50, timed_phase)
    sampler_s = sum(sampler.cpu_times()[:2]) - sampler_before_s
    return f"{marking_s / seconds:.2%} in the job to mark phases, {sampler_s / seconds:.2%} in the sampler"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--steps", type=int, default=2, help="per round")
    options = parser.parse_args()
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    recording = gpucast.record  # imported before the clock starts

    with tempfile.TemporaryDirectory() as folder:
        once_s = -time.perf_counter()
        with recording(Path(folder) / "run.jsonl"):
            once_s += time.perf_counter()
            [sampler] = psutil.Process().children()
            step_s = train(model, optimizer, 10, nullcontext) / 10
            ratios = []
            for pair in range(options.pairs):
                seconds = {}
                for recorded in (True, False) if pair % 2 else (False, True):
                    sampler.resume() if recorded else sampler.suspend()
                    seconds[recorded] = train(
                        model, optimizer, options.steps, gpucast.phase if recorded else nullcontext
                    )
                ratios.append(seconds[True] / seconds[False])
            sampler.resume()
            direct = direct_cost(model, optimizer, sampler)
            once_s -= time.perf_counter()
        once_s += time.perf_counter()

    low, high = stats.bootstrap([ratios], statistics.median, vectorized=False, method="percentile").confidence_interval
    print(
        f"{options.pairs} pairs of {options.steps} steps of {step_s * 1e3:.0f} ms, {torch.get_num_threads()} thread(s)"
    )
    print(f"recorded / plain wall time: {statistics.median(ratios):.3f} (95% interval {low:.3f} to {high:.3f})")
    print(f"CPU time, as a share of one core: {direct}")
    print(f"entering and leaving `record`, once: {once_s * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
