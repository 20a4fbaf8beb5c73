"""A Lightning callback that marks the phases of a run by itself."""

import os
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from gpucast.recorder.session import phase, record, recording_path


class RecorderCallback(Callback):
    """This callback marks `epoch`, with `data`, `step` and `validation` inside, and `checkpoint`, `test`, `predict`.

    Without a `path` it joins the recording in progress, or else records to run.jsonl. CUDA runs behind the host, so
    the end of a step may fall into the next phase; `synchronize` waits for it, at some cost in speed.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, synchronize: bool = False) -> None:
        self._path, self._synchronize = path, synchronize
        self._recording = ExitStack()
        self._open: list[tuple[str, phase]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A trainer is copied and pickled with its callbacks, and an open recording can be neither.
        return type(self), (self._path,), {"_synchronize": self._synchronize}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()
        rank = trainer.global_rank if trainer.world_size > 1 else None
        self._recording.enter_context(record(self._path or recording_path() or "run.jsonl", rank=rank))
        save = trainer.save_checkpoint

        # Lightning has a hook before a checkpoint is written, but none after.
        @wraps(save)
        def save_in_phase(*args: Any, **kwargs: Any) -> None:
            was_waiting = self._end("data")
            with phase("checkpoint"):
                save(*args, **kwargs)
            if was_waiting:
                self._begin("data")

        vars(trainer)["save_checkpoint"] = save_in_phase
        self._recording.callback(vars(trainer).pop, "save_checkpoint", None)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end("epoch")
        self._begin("epoch")
        self._begin("data")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        self._end("data")
        self._begin("step")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *outputs_and_batch: Any) -> None:
        if self._synchronize and pl_module.device.type == "cuda":
            torch.cuda.synchronize(pl_module.device)
        self._end("step")
        self._wait_for_data(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end("epoch")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end("data")
        self._begin("validation")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end("validation")
        if self._open:  # within an epoch
            self._wait_for_data(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("predict")

    def _wait_for_data(self, trainer: Trainer) -> None:
        if not trainer.is_last_batch:
            self._begin("data")

    def _begin(self, name: str) -> None:
        self._open.append((name, phase(name).__enter__()))

    def _end(self, name: str) -> bool:
        """End the phase of this name and those inside it. False if it was not open."""
        was_open = False
        while any(open_name == name for open_name, _ in self._open):
            self._open.pop()[1].__exit__()
            was_open = True
        return was_open

    def _finish(self) -> None:
        if self._open:
            self._end(self._open[0][0])
        self._recording.close()
