"""Do `explain`'s shares agree with real per-module timings on this CPU?

Hooks clock each module's own time on one thread, in the forward pass and in the autograd nodes that it leaves behind.
Agreement is the share of the step that both sides put in the same place: the sum of min(predicted, measured).
Sharing the step out by FLOPs is the baseline.
"""

import argparse
import statistics
import time
from collections import Counter

import torch
from scipy.stats import kendalltau
from torch import nn

import gpucast
from gpucast.capture.trace.structural_copy import map_tensors
from gpucast.capture.trace.training import training_loss
from gpucast.models.load import load_model
from gpucast.models.recipe import Recipe
from gpucast.profiling.inventory import take_inventory
from gpucast.profiling.roofs import describe_device
from gpucast.profiling.target import Target

MODELS = ("resnet50", "mobilenetv3_large_100", "efficientnet_b0", "convnext_tiny", "vit_small_patch16_224")
ROW = "{:<22} {:<5} {:>14} {:>16} {:>14}"
Place = tuple[str, ...]  # the pass, then the module's path


class ModuleClock:
    """The thread's CPU time, which other programs disturb less than wall time, by pass and module."""

    def __init__(self, model: nn.Module) -> None:
        self.seconds: Counter[Place] = Counter()
        self._place: Place = ()
        self._since_s = 0.0
        self._paths: list[Place] = [()]
        self._claimed: set[object] = set()
        for name, module in model.named_modules():
            path = tuple(name.split(".")) if name else ()
            module.register_forward_pre_hook(lambda _, inputs, path=path: self._turn(inputs, [*self._paths, path]))
            module.register_forward_hook(lambda _, inputs, output: self._turn(output, self._paths[:-1]))

    def switch(self, place: Place) -> None:
        if self._place:
            self.seconds[self._place] += time.thread_time() - self._since_s
        if not place:
            self._claimed.clear()
        self._place, self._since_s = place, time.thread_time()

    def _turn(self, tensors: object, paths: list[Place]) -> None:
        self.switch(("forward", *paths[-1]))
        map_tensors(lambda tensor: self._claim(tensor.grad_fn, ("backward", *self._paths[-1])), tensors)
        self._paths, self._since_s = paths, time.thread_time()

    def _claim(self, node: torch.autograd.graph.Node | None, place: Place) -> None:
        if node is not None and node not in self._claimed:
            self._claimed.add(node)
            node.register_prehook(lambda _: self.switch(place))
            for earlier, _ in node.next_functions:
                self._claim(earlier, place)


def measure(name: str, mode: str, batch: int, repeats: int) -> dict[Place, float]:
    model, args, kwargs = load_model(Recipe(model=name), batch, "cpu", mode == "train")
    model.train(mode == "train")
    clock, optimizer, steps = ModuleClock(model), torch.optim.AdamW(model.parameters()), []
    for _ in range(1 + repeats):
        clock.seconds = Counter()
        with torch.set_grad_enabled(mode == "train"):
            output = model(*args, **kwargs)
        if mode == "train":
            loss = training_loss(output)
            clock.switch(("backward",))
            loss.backward()
            clock.switch(("optimizer",))
            optimizer.step()
            optimizer.zero_grad()
        clock.switch(())
        steps.append(clock.seconds)
    return {place: statistics.median(step[place] for step in steps[1:]) for place in steps[-1]}


def shares(values: dict[Place, float], levels: int | None) -> Counter[Place]:
    totals: Counter[Place] = Counter()
    for place, value in values.items():
        totals[place[:levels]] += value / sum(values.values())
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--checkpoint")
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = describe_device(take_inventory(Target(kind="cpu", threads=1), 1))

    print(f"{device.name}, batch {options.batch}")
    print(ROW.format("model", "mode", "to depth 3, %", "every module, %", "Kendall's tau"))
    results = []
    for name in options.models:
        for mode in ("infer", "train"):
            measured = measure(name, mode, options.batch, options.repeats)
            table = gpucast.explain(
                name, gpu=device, mode=mode, batch=options.batch, depth=None, checkpoint=options.checkpoint
            )
            predicted, flops = Counter(), Counter()
            for row in table[table["depth"] >= table["depth"].shift(-1, fill_value=0)].itertuples():  # the operators
                place = tuple(row.path.split("/")[1:-1])
                predicted[place] += row.latency_ms
                flops[place] += row.flops
            scores = [
                100 * (shares(guess, levels) & shares(measured, levels)).total()
                for levels in (3, None)
                for guess in (predicted, flops)
            ]
            real_s = [measured.get(place, 0) for place in predicted]
            scores += [kendalltau(list(guess.values()), real_s).statistic for guess in (predicted, flops)]
            results.append(scores)
            print(table_row(name, mode, scores), flush=True)
    print(table_row("mean", "", [statistics.mean(column) for column in zip(*results, strict=True)]))


def table_row(name: str, mode: str, scores: list[float]) -> str:
    cells = "{:.0f} ({:.0f})|{:.0f} ({:.0f})|{:.2f} ({:.2f})".format(*scores)
    return ROW.format(name, mode, *cells.split("|"))


if __name__ == "__main__":
    main()
