"""What each training framework keeps and exchanges, and what it cannot run.

The rules were read in torch 2.14 with torchtitan 0.4, transformers 5.27 with accelerate 1.16, DeepSpeed 0.20 and
Megatron-LM with its core 0.16. All four leave the choice of an attention kernel to PyTorch, or make the same one.
"""

from typing import Literal, NamedTuple

FrameworkName = Literal["torch", "transformers", "deepspeed", "megatron"]


class Framework(NamedTuple):
    """The defaults are those of PyTorch's own DDP, FSDP2 and tensor parallelism."""

    lacks: frozenset[str]  # those of `Workload.features` that it cannot run
    needs_tokens: bool = False  # it builds models of its own, which are language models
    fused_kernels: bool = False  # it always fuses norms, activations and AdamW, but makes the whole logits
    float32_gradients: bool = False  # bfloat16 gradients are accumulated and reduced in float32
    flat_gradients: bool = False  # each is added to one buffer that is always there, and that is what is reduced
    shards_are_masters: bool = True  # sharded weights are kept in float32 alone, and narrowed as they are gathered
    accumulates_whole: bool = False  # gradients are sharded only in the last pass, and whole until then
    all_reduces_shards: bool = False  # where the weights are whole, sharded gradients take an all-reduce
    overlaps_gradients: bool = True  # where the weights are whole, gradients are reduced during the backward pass
    overlaps_gather: bool = False  # the updated weights are gathered beside kernels
    bucket_values: float = 0  # in a buffer through which sharded gradients leave, whatever the model's size
    update_values: float = float("inf")  # the most gradients of sharded weights that an update widens at once
    offloads_gradients: bool = True  # an offloaded optimizer takes each gradient as soon as it is complete
    even_stages: bool = True  # a pipeline's stages have equal numbers of blocks, and not equal work


FRAMEWORKS: dict[FrameworkName, Framework] = {
    # FSDP2 offloads all of the state or none, and `context_parallel` passes keys and values around.
    "torch": Framework(lacks=frozenset({"offload optimizer", "context_exchange all-to-all"})),
    "transformers": Framework(
        # The Trainer has the first three only through DeepSpeed. Without FSDP its bf16 flag means autocast.
        lacks=frozenset(
            {
                "strategy zero1",
                "offload optimizer",
                "context_exchange all-to-all",
                "master weights without FSDP",
                "context_parallel without FSDP",
                "pipeline_parallel",
                "sequence_parallel",
                "expert_parallel",
                "recompute selective",
            }
        ),
        accumulates_whole=True,  # trainer.py runs every pass but the last under `no_sync`
    ),
    "deepspeed": Framework(
        lacks=frozenset(
            {
                "strategy dp",
                "strategy hsdp",
                "precision fp16",
                "precision mixed-fp8",
                "sequence_parallel",
                "virtual_stages",
                "context_exchange ring",
                "a pipeline with sharded gradients",  # runtime/pipe/engine.py
            }
        ),
        # All from runtime/zero/config.py.
        flat_gradients=True,  # contiguous_gradients
        shards_are_masters=False,
        all_reduces_shards=True,  # use_multi_rank_bucket_allreduce
        overlaps_gradients=False,  # overlap_comm is on only in stage 3
        bucket_values=5e8,  # reduce_bucket_size
        update_values=1e9,  # sub_group_size
        even_stages=False,  # PipelineModule balances the parameters, with the embedding and the head
    ),
    "megatron": Framework(
        lacks=frozenset(
            {
                "strategy dp",
                *(f"precision {name}" for name in ("bf16", "fp16", "amp-bf16", "amp-fp16")),
                "optimizer adamw-8bit",
                "offload weights",
                "lora",
                "a pipeline with sharded gradients",
                "expert_parallel with tensor_parallel, but no sequence_parallel",  # transformer/moe/moe_layer.py
            }
        ),
        needs_tokens=True,
        fused_kernels=True,  # those of TransformerEngine
        float32_gradients=True,  # training/arguments.py: accumulate_allreduce_grads_in_fp32
        flat_gradients=True,
        shards_are_masters=False,
        overlaps_gather=True,  # with --overlap-param-gather, which `launch` gives
        offloads_gradients=False,  # optimizer/cpu_offloading copies them at the update
    ),
}
