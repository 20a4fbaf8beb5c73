"""Factories for the crawler's tests: small, or broken in one way each."""

import os
import signal
import threading
import time
from pathlib import Path

import torch
from torch import nn

WIDTH = 64


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))


class ByBatch(Net):
    """Its batch chooses its fate."""

    def forward(self, x):
        print("a model may print")
        if len(x) == 2:
            torch.empty(2**60, dtype=torch.uint8)
        if len(x) == 3:
            raise ValueError(f"no weights in {Path.home()}")
        if len(x) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        if len(x) == 5:
            Path(os.environ["TEST_HANGING"]).touch()
            threading.Event().wait()
        return super().forward(x)


class Amplified(Net):
    """From its call number `after` on, its output and so its gradients are `gain` times as large."""

    def __init__(self, gain, after):
        super().__init__()
        self.gain, self.calls_left = gain, after

    def forward(self, x):
        self.calls_left -= 1
        return super().forward(x) * (self.gain if self.calls_left < 0 else 1)


class NeedsChannelsLast(nn.Sequential):
    def forward(self, x):
        # A new group meets through the file of the first.
        torch.distributed.barrier(torch.distributed.new_group([0, 1]))
        x = super().forward(x)
        assert x.stride(1) == 1
        return x


class Adapted(nn.Module):
    """A bfloat16 layer with a float32 adapter, which runs in those dtypes only if it casts between them."""

    def __init__(self, casts):
        super().__init__()
        self.base, self.adapter, self.casts = nn.Linear(WIDTH, WIDTH).bfloat16(), nn.Linear(WIDTH, 10), casts

    def forward(self, x):
        x = self.base(x)
        return self.adapter(x.to(self.adapter.weight.dtype) if self.casts else x)


def adapted(casts):
    return Adapted(casts), torch.randn(8, WIDTH).bfloat16()


def in_half():
    return Net().half(), torch.randn(8, WIDTH).half()


def lit(with_labels):
    from lightning import LightningModule

    class Lit(LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 10)

        def forward(self, x):
            return self.body(x)

        def training_step(self, batch, index):
            x, labels = batch
            loss = nn.functional.cross_entropy(self.head(self(x)), labels)
            self.log("loss", loss)
            return loss

    x = torch.randn(8, WIDTH)
    return Lit(), (x, torch.zeros(8, dtype=torch.long)) if with_labels else x


def lazy():
    return nn.LazyConv2d(4, 3), torch.randn(2, 3, 8, 8)


def amplified(gain, after=0):
    return Amplified(gain, after), torch.randn(8, WIDTH)


def convolutions():
    return NeedsChannelsLast(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)), torch.randn(2, 3, 8, 8)


def net():
    return Net(), torch.randn(8, WIDTH)


def by_batch():
    return ByBatch(), torch.randn(1, WIDTH)


def with_spare_layer():
    model = nn.Linear(WIDTH, 10)
    model.spare = nn.Linear(2, 2)
    return model, torch.randn(8, WIDTH)


def held(folder, free_builds=0):
    """Logs each build. After the first few, it waits for as long as the file `hold` exists."""
    log = Path(folder, "builds")
    with log.open("a") as file:
        file.write(".")
    if len(log.read_text()) > free_builds:
        Path(folder, f"holding-{os.environ.get('TEST_NODE', 'here')}").write_text(f"{os.getpid()} {os.getppid()}")
        while Path(folder, "hold").exists():
            time.sleep(0.02)
    return net()


def after_one_step(case):
    """What this rank holds after a step of `case`, and the loss of that step. It runs in a worker."""
    from gpucast.profiling.step import ModelStep

    def local(tensor):
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor

    step, outputs = ModelStep(case, [torch.device("cpu")]), []
    step._module.register_forward_hook(lambda *call: outputs.append(call[-1]))
    step(lambda _: None)
    step.check_finite()
    states = getattr(step._optimizer, "optim", step._optimizer).state.values()
    return {
        "weight_bytes": sum(local(each).nbytes for each in step._module.parameters()),
        "state_bytes": sum(local(state[name]).nbytes for state in states for name in ("exp_avg", "exp_avg_sq")),
        "arithmetic": str(outputs[0].logits.dtype),
        "loss": local(outputs[0].loss).item(),
    }
