"""`gpucast.predict`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpucast.forecast.prediction import Prediction
from gpucast.forecast.remedy import with_remedies
from gpucast.forecast.step_forecaster import open_session
from gpucast.forecast.traced_model import Model
from gpucast.frameworks import FrameworkName
from gpucast.workload import ContextExchange, Mode, Offload, Optimizer, PrecisionName, Recompute, Strategy, WeightFormat


def predict(
    model: Model,
    *,
    gpu: str | Path,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    input: str | Sequence[str] = (),
    batch: int | None = None,
    global_batch: int | None = None,
    size: int | None = None,
    seq_len: int | None = None,
    batch_dim: int | None = None,
    head: str | None = None,
    steps: int | None = None,
    attention: str | None = None,
    mode: Mode = "infer",
    precision: PrecisionName = "fp32",
    optimizer: Optimizer = "adamw",
    recompute: Recompute = "none",
    lora: int | None = None,
    lora_targets: str | Sequence[str] = (),
    weights: WeightFormat | None = None,
    fused_kernels: bool = False,
    channels_last: bool = False,
    compile: bool = False,
    framework: FrameworkName | None = None,
    offload: Offload = "none",
    gpus: int = 1,
    gpus_per_node: int | None = None,
    link: str | Path | None = None,
    network: str | Path | None = None,
    strategy: Strategy = "ddp",
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    virtual_stages: int = 1,
    expert_parallel: int = 1,
    context_parallel: int = 1,
    context_exchange: ContextExchange = "ring",
    sequence_parallel: bool = False,
    micro_batches: int | None = None,
    accumulate: int = 1,
    host: str | float = "typical",
    samples: int | None = None,
    tokens: float | str | None = None,
    input_rate: float | None = None,
    storage_mb_per_s: float | None = None,
    sample_kb: float | None = None,
    prices: str | Path | Mapping[str, float] | None = None,
    checkpoint: str | Path | None = None,
) -> Prediction:
    """Predict one step of `model` on `gpu`: its time with a 90% interval, its throughput and its memory.

    Args:
        model: A name such as "resnet50", "hf:gpt2" or "file.py:factory", or a module, which is left as it is.
        gpu: A name from `gpucast hardware`, a cloud's instance type such as "p5.48xlarge", or a spec file.
        args: A module's example inputs. Their values are rarely read, so meta tensors will do.
        kwargs: A module's example keyword inputs.
        input: The shapes of a factory's inputs, such as "8x3x224x224", if it returns a bare module.
        batch: Samples per replica, in each pass. By default 1, or that of the example inputs.
        global_batch: Samples per step over all replicas and passes. Alone it sets `batch`. With `batch`, which
            is then the micro-batch, it sets the number of passes.
        size: The image's side, for a named model. By default the model's own.
        seq_len: Tokens per sample, for a named model. By default the model's own.
        batch_dim: Which dimension of the first example input is the batch. By default, as the model uses it.
        head: The head of a Hugging Face config's model: "none", a task such as "sequence-classification", or the
            name of a class of transformers. By default the config's own.
        steps: The denoising steps of a diffusion pipeline. The step is then a batch of whole images, with text
            encoders, guidance and VAE. By default it is one pass of the denoiser.
        attention: "fused" (or "sdpa", "flash") runs a fused kernel, and "explicit" (or "eager") stores the matrix of
            scores. "flash2", "flash3" and "cudnn" name the fused kernel's library, and are refused where it cannot run.
            By default a module runs as it is set up, and a named model is fused if it can be.
        mode: "infer" is a forward pass. "train" adds the loss, the backward pass and the optimizer.
        precision: "fp32" is PyTorch's default, with TF32 in convolutions only; "fp32-strict" has it nowhere and
            "tf32" everywhere. "fp16" and "bf16" cast the model, and "amp-fp16" and "amp-bf16" use autocast.
            "mixed-fp16" and "mixed-bf16" cast the model, and keep float32 master weights and optimizer state.
            "mixed-fp8" is "mixed-bf16" with the blocks' linear layers in FP8.
        optimizer: "adamw", "adamw-fused", "adamw-8bit", "adam", "sgd" (with momentum), "sgd-plain" or "none".
        recompute: What the backward pass computes again: "none", "full" (every block) or "selective" (attention).
        lora: The rank of LoRA adapters, which are trained while the model stays frozen.
        lora_targets: The names of the layers that get an adapter, as a list or with commas. By default every linear
            layer of the blocks.
        weights: The format of the linear layers' weights: "fp8", "int8", "int4", "awq", "gptq", "nf4", "fp4",
            "bf16" or "fp16". In training it holds for frozen weights only. By default as the model's config says, or
            else as `precision` does.
        fused_kernels: Whether norms, rotary embedding, gated activations, softmax and the loss are fused kernels.
        channels_last: Whether the model and its images use the channels-last layout.
        compile: Whether the model runs under `torch.compile`.
        framework: "torch" (PyTorch's own DDP, FSDP2 and tensor parallelism), "transformers" (its Trainer, and so TRL
            and axolotl), "deepspeed" or "megatron". By default the first of these that can run the step, and the
            interval of the memory then spans all that can.
        offload: What the host keeps in place of the GPU: "none", "optimizer", or "weights" with the optimizer.
        gpus: GPUs in all.
        gpus_per_node: GPUs in each node. Nodes are filled in turn. By default, as this GPU is usually rented.
        link: What joins the GPUs of a node: a name such as "pcie4", or a spec file. By default the GPU's usual link.
        network: What joins the nodes: a name such as "ethernet-25g", or a spec file. By default that usual node's.
        strategy: How the GPUs beyond the degrees below share the step: "ddp", "dp", "zero1", "zero2", "fsdp"
            (or "zero3"), "hsdp", "tensor" or "pipeline".
        tensor_parallel: The GPUs that share each matmul.
        pipeline_parallel: The stages of consecutive layers.
        virtual_stages: The runs of layers on each GPU of a pipeline. More than one interleave it.
        expert_parallel: The GPUs that share each layer's experts. They are taken from the data-parallel ones, and
            still take batches of their own.
        context_parallel: The GPUs that share each sequence.
        context_exchange: How those attend: "ring" passes keys and values around, and "all-to-all" trades heads for
            positions.
        sequence_parallel: Whether tensor parallelism also divides the norms and residuals, by position.
        micro_batches: Micro-batches in each pass of a pipeline. By default four for each stage.
        accumulate: Forward and backward passes per optimizer step. The predicted time covers them all.
        host: How quickly the CPU issues kernels: "typical", "fast", "slow", or a factor on the typical host's speed.
        samples: Samples per epoch, which gives `epoch_s`.
        tokens: Tokens in the whole run, such as 15e12 or "300B", which gives `epoch_s` in place of `samples`.
        input_rate: The most samples per second that the loaders deliver, in all.
        storage_mb_per_s: The storage's read rate, which caps the throughput together with `sample_kb`.
        sample_kb: The size of a stored sample.
        prices: A price file, or a dict from the names of GPUs or instance types to prices per hour, for the costs.
        checkpoint: A folder from `gpucast train` or `gpucast calibrate`. By default the packaged checkpoint.

    Raises:
        GpucastError: For bad input, with a message that names the cause.
    """
    forecaster, request = open_session(**locals())
    return with_remedies(forecaster, request, *forecaster.predict([request]))
