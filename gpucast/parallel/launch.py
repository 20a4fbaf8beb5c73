"""A training step as each framework's own flags or settings. They give the layout, but not the model or the data."""

import json
import shlex
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from gpucast.frameworks import FrameworkName
from gpucast.workload import Workload


class Job(NamedTuple):
    workload: Workload
    blocks: int  # of the model
    seq_len: int | None = None
    attention: str | None = None  # if the user chose it
    has_experts: bool = False

    @property
    def micro_batch(self) -> int:
        return self.workload.pipeline_batches[1]

    @property
    def passes(self) -> int:
        return self.workload.pipeline_batches[0] * self.workload.accumulate

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.passes * self.workload.replicas


@lru_cache(maxsize=4096)  # a sweep asks about the same workloads on each GPU
def launch_text(job: Job) -> str:
    """Return the settings with which the workload's framework runs the step as it was priced."""
    return _WRITERS[job.workload.framework_name](job)


def _megatron(job: Job) -> str:
    """Return the flags of Megatron-LM's pretrain_gpt.py."""
    workload, mesh, sharded = job.workload, job.workload.mesh, job.workload.sharded
    runs, uses_fsdp = mesh.pipeline * workload.virtual_stages, "gradient" in sharded
    offloads, is_full = workload.offload != "none", workload.recompute == "full"
    # Megatron insists on equal stages unless each is spelt out: E is the embedding, t a block and L the loss.
    layout = "|".join(
        "t" * sum(block * runs // job.blocks == run for block in range(job.blocks)) for run in range(runs)
    )
    is_uneven = job.blocks % runs > 0
    return _flags(
        {
            "micro-batch-size": job.micro_batch,
            "global-batch-size": job.global_batch,
            "seq-length": job.seq_len,
            "tensor-model-parallel-size": mesh.tensor,
            "sequence-parallel": workload.sequence_parallel and mesh.tensor > 1,
            "pipeline-model-parallel-size": mesh.pipeline,
            "pipeline-model-parallel-layout": is_uneven and f"E{layout}L",
            "num-virtual-stages-per-pipeline-rank": not is_uneven and _above_one(workload.virtual_stages),
            "context-parallel-size": _above_one(mesh.context),
            "cp-comm-type": mesh.context > 1 and {"ring": "p2p", "all-to-all": "a2a"}[workload.context_exchange],
            "expert-model-parallel-size": _above_one(mesh.expert),
            "moe-token-dispatcher-type": job.has_experts and "alltoall",
            "moe-grouped-gemm": job.has_experts,
            "bf16": workload.numerics.weights == "bfloat16",
            "fp16": workload.numerics.weights == "float16",
            "fp8-format": workload.numerics.fp8_linears and "hybrid",
            "optimizer": workload.optimizer.startswith("sgd") and "sgd",
            "use-distributed-optimizer": bool(sharded) or offloads,
            "num-distributed-optimizer-instances": bool(sharded) and _above_one(mesh.replicate),
            "use-megatron-fsdp": uses_fsdp,
            "data-parallel-sharding-strategy": uses_fsdp and "optim_grads" + "_params" * ("weight" in sharded),
            "ckpt-format": uses_fsdp and "fsdp_dtensor",
            "overlap-grad-reduce": mesh.copies > 1,
            "overlap-param-gather": bool(sharded),
            "optimizer-cpu-offload": offloads,
            "optimizer-offload-fraction": offloads and 1.0,
            "use-precision-aware-optimizer": offloads,
            "recompute-granularity": workload.recompute != "none" and workload.recompute,
            "recompute-method": is_full and "uniform",
            "recompute-num-layers": is_full and 1,
            "attention-backend": _MEGATRON_ATTENTION.get(job.attention),
            "cross-entropy-loss-fusion": True,
        }
    )


def _deepspeed(job: Job) -> str:
    """Return the JSON of a DeepSpeed config."""
    workload, mesh, numerics = job.workload, job.workload.mesh, job.workload.numerics
    offloads = {"offload_optimizer": workload.offload != "none", "offload_param": workload.offload == "weights"}
    # A lone GPU shards nothing, but offload belongs to ZeRO: that of the optimizer to stage 2, and of weights to 3.
    stage = len(workload.sharded) or {"none": 0, "optimizer": 2, "weights": 3}[workload.offload]
    in_16_bits = {} if numerics.master else {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    config = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": job.micro_batch,
        "gradient_accumulation_steps": job.passes,
        "bf16": numerics.weights == "bfloat16" and {"enabled": True, **(in_16_bits if stage else {})},
        "fp16": numerics.weights == "float16" and {"enabled": True},
        "torch_autocast": numerics.autocast and {"enabled": True, "dtype": numerics.autocast},
        "zero_optimization": {"stage": stage} | {name: {"device": "cpu"} for name, used in offloads.items() if used},
        "tensor_parallel": mesh.tensor > 1 and {"autotp_size": mesh.tensor},
        "pipeline": mesh.pipeline > 1 and {"stages": mesh.pipeline},
        "expert_parallel": mesh.expert > 1 and {"enabled": True, "autoep_size": mesh.expert},
        "sequence_parallel_size": _above_one(mesh.context),
    }
    return json.dumps({name: value for name, value in config.items() if value})


def _transformers(job: Job) -> str:
    """Return the flags of `TrainingArguments`, after any variables that accelerate reads from the environment."""
    workload, mesh, numerics = job.workload, job.workload.mesh, job.workload.numerics
    uses_fsdp, is_mixed = bool(workload.sharded) or workload.offload != "none", numerics.autocast or numerics.master
    fsdp = {"reshard_after_forward": workload.sharded[-1:] != ("gradient",), "cpu_offload": workload.offload != "none"}
    variables = ["ACCELERATE_MIXED_PRECISION=fp8"] * numerics.fp8_linears
    if max(mesh.tensor, mesh.context, min(mesh.replicate, mesh.shard)) > 1:
        shards = max(mesh.shard // mesh.context, 1)
        sizes = {"DP_REPLICATE": mesh.replicas // shards, "DP_SHARD": shards, "TP": mesh.tensor, "CP": mesh.context}
        variables += ["ACCELERATE_USE_PARALLELISM_CONFIG=true"]
        variables += [f"PARALLELISM_CONFIG_{name}_SIZE={size}" for name, size in sizes.items()]
    flags = {
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": job.passes,
        "bf16": bool(is_mixed) and numerics.arithmetic == "bfloat16" and not numerics.fp8_linears,
        "fp16": bool(is_mixed) and numerics.arithmetic == "float16",
        "tf32": numerics.tf32_matmuls,
        "optim": _TRAINER_OPTIMIZERS.get(workload.optimizer),
        "gradient_checkpointing": workload.recompute == "full",
        "use_liger_kernel": workload.fused_kernels,
        "torch_compile": workload.compile,
        "fsdp": uses_fsdp,
        "fsdp_config": uses_fsdp and json.dumps(fsdp),
    }
    return " ".join([*variables, _flags(flags)])


def _torch(job: Job) -> str:
    """Return the command that starts the processes, and the calls that divide the model, each on a line."""
    workload, mesh, numerics = job.workload, job.workload.mesh, job.workload.numerics
    sizes = {"pipeline": mesh.pipeline, "replicate": mesh.replicate, "shard": mesh.shard, "tensor": mesh.tensor}
    names = tuple(name for name, size in sizes.items() if size > 1)
    data = tuple(name for name in names if name in ("replicate", "shard"))
    uses_fsdp = "gradient" in workload.sharded or workload.offload != "none"
    arguments = {
        f"mesh=mesh[{', '.join(map(repr, data))}]": data,
        "reshard_after_forward=False": workload.sharded[-1:] == ("gradient",),
        f"mp_policy=MixedPrecisionPolicy(param_dtype=torch.{numerics.weights})": numerics.master,
        "offload_policy=CPUOffloadPolicy()": workload.offload != "none",
    }
    schedule = "ScheduleInterleaved1F1B(stages" if workload.virtual_stages > 1 else "Schedule1F1B(stage"
    styles = "ColwiseParallel and RowwiseParallel" + ", with SequenceParallel" * workload.sequence_parallel
    per_node = min(workload.gpus, workload.gpus_per_node)
    lines = {
        f"torchrun --nnodes {workload.nodes} --nproc-per-node {per_node}": names,
        f"mesh = init_device_mesh('cuda', {tuple(sizes[name] for name in names)}, mesh_dim_names={names})": names,
        "convert_to_float8_training(model)  # from torchao": numerics.fp8_linears,
        f"parallelize_module(block, mesh['tensor'], plan)  # {styles}": mesh.tensor > 1,
        f"ParallelismConfig(expert_parallel_degree={mesh.expert})  # from torchtitan": mesh.expert > 1,
        f"ParallelismConfig(context_parallel_degree={mesh.context})  # from torchtitan": mesh.context > 1,
        f"fully_shard({', '.join(['block', *_chosen(arguments)])})  # each block, and then the model": uses_fsdp,
        f"DistributedDataParallel(model, device_mesh=mesh[{data[0] if data else ''!r}])": data and not uses_fsdp,
        "ZeroRedundancyOptimizer(model.parameters(), optimizer_class)": workload.sharded == ("optimizer",),
        "DataParallel(model)": mesh.threads > 1,
        f"torch.autocast('cuda', torch.{numerics.autocast})": numerics.autocast,
        "checkpoint(block, *inputs, use_reentrant=False)": workload.recompute == "full",
        f"{schedule}, n_microbatches={job.passes})  # {workload.virtual_stages} on each GPU": mesh.pipeline > 1,
        f"DataLoader(data, batch_size={job.micro_batch})  # {job.passes} for each optimizer step": True,
    }
    return "\n".join(_chosen(lines))


def _flags(values: dict[str, Any]) -> str:
    """A flag whose value is True stands alone, and one without a value is left out."""
    pairs = ([f"--{name}", str(value)][: 1 + (value is not True)] for name, value in values.items() if value)
    return shlex.join(word for pair in pairs for word in pair)


def _chosen(texts: dict[str, Any]) -> list[str]:
    return [text for text, applies in texts.items() if applies]


def _above_one(degree: int) -> int | None:
    return degree if degree > 1 else None


_MEGATRON_ATTENTION: dict[str | None, str] = {
    "flash2": "flash",
    "flash3": "flash",
    "cudnn": "fused",
    "explicit": "unfused",
}
_TRAINER_OPTIMIZERS = {
    "adam": "adamw_torch",
    "adamw": "adamw_torch",
    "adamw-fused": "adamw_torch_fused",
    "adamw-8bit": "adamw_bnb_8bit",
    "sgd": "sgd",
    "sgd-plain": "sgd",
}
_WRITERS: dict[FrameworkName, Callable[[Job], str]] = {
    "torch": _torch,
    "transformers": _transformers,
    "deepspeed": _deepspeed,
    "megatron": _megatron,
}
