"""How much does recording slow a real training run?

ResNet-18 trains on the CPU in short rounds, with a phase around each load, step, forward, backward and update.
Recorded and plain rounds alternate in ABBA order, so that a drift in the machine's speed cancels.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import torch
import torchvision
from scipy import stats

import gpucast


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> None:
    for _ in range(steps):
        with gpucast.phase("load"):
            images, labels = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
        with gpucast.phase("step"):
            with gpucast.phase("forward"):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            with gpucast.phase("backward"):
                loss.backward()
            with gpucast.phase("update"):
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)


def sampler_cpu_s() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def summary(ratios: list[float]) -> str:
    interval = stats.bootstrap([ratios], statistics.median, vectorized=False, method="percentile").confidence_interval
    return f"{statistics.median(ratios):.4f} (95% interval {interval.low:.4f} to {interval.high:.4f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=30)
    parser.add_argument("--steps", type=int, default=10, help="per round")
    options = parser.parse_args()
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    train(model, optimizer, 3)

    rounds: dict[bool, list[tuple[float, float, float]]] = {True: [], False: []}
    with tempfile.TemporaryDirectory() as folder:
        for pair in range(options.pairs):
            for recorded in (True, False) if pair % 2 else (False, True):
                before_s = time.perf_counter()
                with gpucast.record(Path(folder) / "run.jsonl") if recorded else nullcontext():
                    settling_s = time.perf_counter()
                    train(model, optimizer, 3)  # the sampler starts meanwhile, which a real run pays for only once
                    sampler_s = sampler_cpu_s()
                    start_s, start_cpu_s = time.perf_counter(), time.process_time()
                    train(model, optimizer, options.steps)
                    end_s, end_cpu_s = time.perf_counter(), time.process_time()
                    cpu_s = end_cpu_s - start_cpu_s + sampler_cpu_s() - sampler_s
                    leaving_s = time.perf_counter()
                once_s = settling_s - before_s + time.perf_counter() - leaving_s
                rounds[recorded].append((end_s - start_s, cpu_s, once_s))

    pairs = list(zip(rounds[True], rounds[False], strict=True))
    step_ms = statistics.median(plain[0] for _, plain in pairs) / options.steps * 1000
    print(f"{options.pairs} pairs of {options.steps} steps of {step_ms:.0f} ms, {torch.get_num_threads()} thread(s)")
    print("recorded / plain, wall time:", summary([recorded[0] / plain[0] for recorded, plain in pairs]))
    print(
        "recorded / plain, CPU time with the sampler's:", summary([recorded[1] / plain[1] for recorded, plain in pairs])
    )
    print(f"entering and leaving `record`, once: {statistics.median(one[2] for one, _ in pairs) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
