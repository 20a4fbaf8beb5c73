"""Build the step that `predict` predicts: the same model, precision, layout, loss and optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from gpucast.capture.prepare import autocast_dtype
from gpucast.capture.trace.structural_copy import tensors_in
from gpucast.capture.trace.training import training_loss
from gpucast.errors import GpucastError
from gpucast.generation import Generation
from gpucast.profiling.case import Case
from gpucast.profiling.placement import configure_kernels, load_placed
from gpucast.profiling.timer import Mark

_LEARNING_RATE = 1e-6  # so small that the weights hardly move over any number of repeats
_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": optim.AdamW,
    "adamw-fused": partial(optim.AdamW, fused=True),
    "adam": optim.Adam,
    "sgd": partial(optim.SGD, momentum=0.9),
    "sgd-plain": optim.SGD,
}
# Adam's usual 1e-8 is 0 in float16, and so is the square of a small gradient, which leaves 0 to divide by.
_FLOAT16_EPSILON = 1e-4
_SCALE_BACKOFF = 0.25
_MOST_SCALE_TRIES = 12
_SCALE_MARGIN = 8  # for gradients that vary from step to step, as under dropout


class ModelStep:
    """A callable step of `case` on `devices`: one device, or all of them under DataParallel."""

    def __init__(self, case: Case, devices: list[torch.device]) -> None:
        workload = self._workload = case.workload
        self._devices = devices
        torch.manual_seed(0)
        self._module, self._args, self._kwargs = load_placed(case, devices[0])
        configure_kernels(workload.numerics, case.recipe.attention)  # after the user's code, which has its own ideas
        # The scale never grows, since a scaler finds its limit by overflowing.
        self._scaler = torch.amp.GradScaler(
            devices[0].type, backoff_factor=_SCALE_BACKOFF, growth_interval=2**30, enabled=case.has_grad_scaler
        )

        self._forward: Callable[..., Any] = self._module
        if workload.mesh.threads > 1:
            self._forward = nn.DataParallel(self._module, device_ids=devices)
        elif workload.replicas > 1 and workload.mode == "train" and not case.uses_fsdp:
            self._forward = self._distributed()
        self._no_sync = getattr(self._forward, "no_sync", nullcontext)
        if case.uses_fsdp and not case.sharded:
            self._no_sync = self._fsdp_no_sync
        if workload.compile:
            self._forward = torch.compile(self._forward)
        self._optimizer = self._make_optimizer(case) if case.has_optimizer else None
        self._loss_scale = self._settle_loss_scale() if case.has_grad_scaler else self._scaler.get_scale()

    def __call__(self, mark: Mark) -> None:
        if self._workload.mode == "infer":
            with torch.no_grad(), self._autocast():
                self._forward(*self._args, **self._kwargs)
            mark("forward")
            return
        for passes_left in reversed(range(self._workload.accumulate)):
            with self._no_sync() if passes_left else nullcontext():
                self._forward_and_backward(mark)
        if self._optimizer:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        (self._optimizer or self._module).zero_grad()
        mark("optimizer")

    def check_finite(self) -> None:
        """Raise a `GpucastError` if a number overflowed, since the steps so far were then not those of a real job."""
        if self._scaler.get_scale() != self._loss_scale:
            raise GpucastError("The gradients overflowed, so the gradient scaler skipped the optimizer in some steps.")
        for name, weight in self._module.named_parameters():
            if weight.is_floating_point() and not _is_finite(weight):
                raise GpucastError(f"The weights of {name} are not finite after these steps, so their time is void.")

    @property
    def gradient_bytes(self) -> int:
        """This counts the gradients of the whole model, also where it is sharded."""
        return sum(one.numel() * one.element_size() for one in self._module.parameters() if one.requires_grad)

    def lasting_tensors(self) -> Iterator[Tensor]:
        """What stays in memory between steps."""
        yield from self._module.parameters()
        yield from self._module.buffers()
        yield from tensors_in(
            (self._args, self._kwargs, list(self._optimizer.state.values()) if self._optimizer else ())
        )

    def _autocast(self) -> Any:
        dtype = autocast_dtype(self._workload)
        return torch.autocast(self._devices[0].type, dtype) if dtype else nullcontext()

    def _forward_and_backward(self, mark: Mark) -> None:
        with self._loss_by_shares():
            with self._autocast():
                # A training loop holds the output through the backward pass, and a language model's is gigabytes.
                output = self._forward(*self._args, **self._kwargs)
                loss = training_loss(output)
            loss = self._scaler.scale(loss)
            mark("forward")
            loss.backward()
        mark("backward")

    def _loss_by_shares(self) -> Any:
        if self._workload.mesh.tensor == 1:
            return nullcontext()
        from torch.distributed.tensor.parallel import loss_parallel

        return loss_parallel()

    @contextmanager
    def _fsdp_no_sync(self) -> Iterator[None]:
        module: Any = self._module
        module.set_requires_gradient_sync(False)
        yield
        module.set_requires_gradient_sync(True)

    def _distributed(self) -> nn.Module:
        # DDP fails on a parameter without a gradient unless it is told to look for them, which costs time.
        self._forward_and_backward(lambda _: None)
        unused = any(one.requires_grad and one.grad is None for one in self._module.parameters())
        self._module.zero_grad()
        device_ids = self._devices if self._devices[0].type == "cuda" else None
        return nn.parallel.DistributedDataParallel(self._module, device_ids=device_ids, find_unused_parameters=unused)

    def _make_optimizer(self, case: Case) -> optim.Optimizer:
        parameters = [one for one in self._module.parameters() if one.requires_grad]
        make = partial(_OPTIMIZERS[case.workload.optimizer], lr=_LEARNING_RATE)
        if "adam" in case.workload.optimizer and any(one.dtype == torch.float16 for one in parameters):
            make = partial(make, eps=_FLOAT16_EPSILON)
        if case.sharded == ("optimizer",):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(parameters, make.func, **make.keywords)  # type: ignore[arg-type]
        # A multi-tensor kernel takes only tensors that are spread over the same ranks.
        groups: dict[object, list[Tensor]] = {}
        for one in parameters:
            groups.setdefault(getattr(one, "device_mesh", None), []).append(one)
        return make([{"params": group} for group in groups.values()])

    def _settle_loss_scale(self) -> float:
        """Step until the gradients no longer overflow. Until then the scaler skips the optimizer."""
        for _ in range(_MOST_SCALE_TRIES):
            scale = self._scaler.get_scale()
            self(lambda _: None)
            if self._scaler.get_scale() == scale:
                self._scaler.update(scale / _SCALE_MARGIN)
                return self._scaler.get_scale()
        raise GpucastError("The gradients are not finite at any loss scale, so the optimizer would never run.")


def _is_finite(weight: Tensor) -> bool:
    """Test a sum, since `isfinite` needs memory that a step which only just fits does not leave."""
    shard = weight.to_local() if hasattr(weight, "to_local") else weight
    return bool(shard.detach().sum(dtype=torch.float32).isfinite())


class GenerationStep:
    """A callable batch of requests. Its phase "prefill" ends with the first token, and "decode" with the last."""

    def __init__(self, case: Case, generation: Generation, device: torch.device) -> None:
        torch.manual_seed(0)
        self._generation = generation
        # At its full length, so that a model with too few positions is refused.
        recipe = replace(case.recipe, seq_len=generation.prompt_tokens + generation.output_tokens - 1)
        self._model: Any
        self._model, _, inputs = load_placed(Case(recipe, case.workload), device)
        if not self._model.can_generate():
            raise GpucastError(f"{type(self._model).__name__} generates no tokens. Choose another head.")
        configure_kernels(case.workload.numerics, case.recipe.attention)
        main = self._model.main_input_name
        if main == "input_ids":
            prompt = inputs[main][:, -generation.prompt_tokens :].contiguous()
            self._inputs = {main: prompt, "attention_mask": torch.ones_like(prompt)}
        else:  # the encoder takes a sound or an image, and the prompt is the decoder's
            prompt = inputs["decoder_input_ids"][:, -generation.prompt_tokens :].contiguous()
            self._inputs = {main: inputs[main], "decoder_input_ids": prompt}
        settings = self._model.generation_config
        settings.eos_token_id = None  # every request runs to its last token
        settings.decoder_start_token_id = settings.decoder_start_token_id or 0

    def __call__(self, mark: Mark) -> None:
        passes = 0

        def count(*_: object) -> None:
            nonlocal passes
            passes += 1
            if passes == 2:
                mark("prefill")

        tokens = self._generation.output_tokens
        with self._model.register_forward_pre_hook(count):
            self._model.generate(**self._inputs, max_new_tokens=tokens, do_sample=False, num_beams=1, use_cache=True)
        mark("decode" if passes > 1 else "prefill")
        if passes != tokens:
            raise GpucastError(f"{type(self._model).__name__} made {passes:,} passes for {tokens:,} tokens.")

    def lasting_tensors(self) -> Iterator[Tensor]:
        """What stays in memory between batches."""
        yield from (*self._model.parameters(), *self._model.buffers(), *self._inputs.values())
