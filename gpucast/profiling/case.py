"""One thing to measure, and what came of it. What PyTorch, transformers and peft cannot run is refused by name."""

from dataclasses import dataclass, fields, replace
from typing import Any

from gpucast.capture.ops.optimizer import has_grad_scaler
from gpucast.errors import GpucastError
from gpucast.generation import Generation
from gpucast.models.recipe import Recipe
from gpucast.schema import keywords_of
from gpucast.workload import GLOBAL_BATCH, Workload

# A case with one of these generates tokens.
REQUEST_KEYWORDS = keywords_of(Generation, "batch")
# Each is a flag of `gpucast crawl` and a key of its plans.
CASE_KEYWORDS = (*keywords_of(Recipe), *keywords_of(Workload), GLOBAL_BATCH, *REQUEST_KEYWORDS)

_DEFAULTS = {each.name: each.default for each in (*keywords_of(Recipe), *keywords_of(Workload))}
# What a case that generates tokens may set. The last four are only recorded.
_OF_GENERATION = {"prompt_tokens", "output_tokens", "batch", "precision", "attention", "head"}
_OF_GENERATION |= {"host", "link", "network", "gpus_per_node"}


@dataclass(frozen=True, slots=True)
class Case:
    recipe: Recipe
    workload: Workload
    generation: Generation | None = None  # without the engine's version, which the machine decides

    @property
    def processes(self) -> int:
        return self.workload.gpus // self.workload.mesh.threads

    @property
    def has_optimizer(self) -> bool:
        return self.workload.mode == "train" and self.workload.optimizer != "none"

    @property
    def has_grad_scaler(self) -> bool:
        return has_grad_scaler(self.workload)

    @property
    def has_master_weights(self) -> bool:
        return self.workload.mode == "train" and self.workload.numerics.master is not None

    @property
    def sharded(self) -> tuple[str, ...]:
        """The roles of the tensors that exist in this mode, and of which each rank keeps a share."""
        roles = self.workload.division.sharded if self.workload.mesh.shard > 1 else ()
        return tuple(role for role in roles if role == "weight" or self.workload.mode == "train")

    @property
    def uses_fsdp(self) -> bool:
        """FSDP runs the case if it is sharded, keeps master weights, or has replicas of a split model."""
        mesh = self.workload.mesh
        joins_shares = self.workload.mode == "train" and mesh.tensor > 1 and mesh.replicas > 1
        return bool({"weight", "gradient"} & {*self.sharded}) or self.has_master_weights or joins_shares


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    timeout: float = 600.0  # seconds for a whole case: building, compiling and timing
    max_seconds: float = 3.0  # for the timed repeats, if they are not stable before


@dataclass(frozen=True, kw_only=True, slots=True)
class CaseResult:
    status: str = "ok"  # or "oom", "timeout", "crash", "error"
    error: str | None = None
    latency_ms: float | None = None
    first_token_ms: float | None = None
    token_ms: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    spread_ms: float | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    peak_allocated_bytes: int | None = None
    peak_device_bytes: int | None = None
    repeats: int | None = None
    stable: bool | None = None
    all_reduce_ms: float | None = None
    all_reduce_bytes: int | None = None


def make_case(config: str, options: dict[str, Any]) -> Case:
    """Return a case whose recipe has no model yet. `options` has the keywords that the user gave."""

    def given(schema: type) -> dict[str, Any]:
        return {each.name: options[each.name] for each in fields(schema) if each.name in options}

    generation = None
    if any(each.name in options for each in REQUEST_KEYWORDS):
        options = {"precision": "bf16", **options}
        _check_generation(options)
        generation = Generation(engine="transformers", greedy=True, **given(Generation))
    workload = Workload(**given(Workload))
    if "gpus_per_node" in options and workload.gpus > options["gpus_per_node"]:
        raise GpucastError(f"A case runs on one node, but {workload.gpus} GPUs at {workload.gpus_per_node} need more.")
    workload = replace(workload, gpus_per_node=max(workload.gpus_per_node, workload.gpus))
    if (global_batch := options.get(GLOBAL_BATCH.name)) is not None:
        if {"batch", "accumulate"} <= options.keys():
            raise GpucastError("batch and global_batch together set the number of passes, so leave accumulate out.")
        divide = workload.with_passes_for if "batch" in options else workload.with_global_batch
        workload = divide(global_batch)
    case = Case(Recipe(model="", config=config, **given(Recipe)), _without_unused(workload), generation)
    _check_runnable(case)
    return case


def _without_unused(workload: Workload) -> Workload:
    """An option without effect takes its default, so that the same step is not measured under two names."""
    unused = ["micro_batches", "virtual_stages", "context_exchange"]
    if workload.mode == "infer":
        unused += ["optimizer", "recompute", *(keyword.name for keyword in keywords_of(Workload, "passes"))]
    if workload.gpus == 1:
        unused += [keyword.name for keyword in keywords_of(Workload, "mesh")]
    if workload.mesh.tensor == 1:
        unused += ["sequence_parallel"]
    return replace(workload, **{key: _DEFAULTS[key] for key in unused})


def _check_generation(options: dict[str, Any]) -> None:
    for key, value in options.items():
        if key not in _OF_GENERATION and value != _DEFAULTS.get(key):
            raise GpucastError(f"A crawl generates tokens with plain transformers on one GPU, so leave out {key}.")
    if options["precision"] not in ("bf16", "fp16"):
        raise GpucastError(f"A crawl generates tokens in bf16 or fp16, not in {options['precision']}.")


def _check_runnable(case: Case) -> None:
    workload, mesh = case.workload, case.workload.mesh
    only_state_is_sharded = case.sharded == ("optimizer",)
    refusals = {
        f"weights {workload.weights}, which needs a library of quantised kernels": workload.weights,
        "fused_kernels, which needs a library such as Liger. It can run compile": workload.fused_kernels,
        "the attention flash3, which is no part of PyTorch. It can run flash2 and cudnn": (
            case.recipe.attention == "flash3"
        ),
        "the optimizer adamw-8bit, which needs bitsandbytes": workload.optimizer == "adamw-8bit",
        "a pipeline, which needs the model divided by hand": mesh.pipeline > 1,
        f"the framework {workload.framework}, since it runs PyTorch alone": workload.framework not in (None, "torch"),
        "mixed-fp8, which needs a library such as torchao": workload.numerics.fp8_linears,
        "offload": workload.offload != "none",
        "expert_parallel, which needs changes to the model's code": mesh.expert > 1,
        "context_parallel, which needs changes to the model's code": mesh.context > 1,
        "sequence_parallel, which needs changes to the model's code": workload.sequence_parallel,
        f"{workload.precision} under {workload.strategy}, since FSDP keeps its master weights. Choose ddp, zero2 or "
        "fsdp": case.has_master_weights and (only_state_is_sharded or mesh.threads > 1),
        "tensor parallelism under zero1. Choose ddp, zero2 or fsdp": mesh.tensor > 1 and only_state_is_sharded,
        "tensor parallelism with lora": mesh.tensor > 1 and workload.lora,
        f"tensor parallelism with the gradient scaler of {workload.precision}. Choose bf16, amp-bf16 or "
        "mixed-bf16": mesh.tensor > 1 and case.has_grad_scaler,
    }
    for what, applies in refusals.items():
        if applies:
            raise GpucastError(f"A crawl cannot run {what}.")
