"""Hugging Face's optimum-benchmark: transformers 4.35 on one A100, with a forward pass over the prompt timed apart."""

import re
from collections.abc import Iterator

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.language_models import model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import Source
from gpucast.generation import Generation
from gpucast.hardware.catalogue import find_device
from gpucast.workload import Timing, WeightFormat, Workload

# By a word of the experiment's name, the most exact first: the format, and whose kernels multiply it. The runs of
# bitsandbytes leave its 4-bit type at the default, a float that is stored and widened just as nf4 is.
_FORMATS: dict[str, tuple[WeightFormat, str]] = {
    "exllamav2": ("int4", "exllamav2"),
    "gptq": ("int4", "gptq"),
    "gemv": ("int4", "awq-gemv"),
    "awq": ("int4", "awq"),
    "bnb": ("nf4", "bitsandbytes"),
}
_FUSED_ATTENTION = {"bt": "/sdpa", "fa2": "/flash-attention-2"}
_MODEL = re.compile(r"(llama|llama-2|vicuna)-\d+b|mistral-7b-v0.1")


def read(files: list[PinnedFile]) -> Iterator[Measurement]:
    return (_measurement(row) for file in files for row in file.csv_rows())


def _measurement(row: dict[str, str]) -> Measurement:
    # The columns of quantisation miss the checkpoints that came quantised.
    words = row["experiment_name"].partition("-")[0].split("+")
    weights, library = next((found for word, found in _FORMATS.items() if word in words), (None, "pytorch"))
    fused = _FUSED_ATTENTION.get(words[-1], "")
    model = next(_MODEL.finditer(row["model"].lower()))[0]
    version, output = row["environment.transformers_version"].removesuffix(".dev0"), int(row["benchmark.new_tokens"])
    first_token_ms, latency_ms = (1000 * float(row[f"{call}.latency(s)"]) for call in ("forward", "generate"))
    allocated_mb = row.get("generate.max_memory_allocated(MB)")
    return Measurement(
        source=SOURCE.name,
        system=f"transformers-{version[:4]}{fused}",
        **model_keys(model, attention="fused" if fused else "explicit"),
        # Mistral's file lists two GPUs, but its memory and times are those of one.
        workload=Workload(batch=int(row["benchmark.input_shapes.batch_size"]), precision="fp16", weights=weights),
        device=find_device("A100-SXM4-80GB"),
        timing=Timing(torch_version=row["backend.version"].partition("+")[0], kernel_library=library),
        generation=Generation(
            prompt_tokens=int(row["benchmark.input_shapes.sequence_length"]),
            output_tokens=output,
            engine="transformers",
            engine_version=version,
            greedy=True,
            all_logits=True,
        ),
        table="+".join(words),
        latency_ms=latency_ms,
        first_token_ms=first_token_ms,
        token_ms=(latency_ms - first_token_ms) / (output - 1),
        peak_allocated_bytes=int(allocated_mb) * 10**6 if allocated_mb else None,
    )


SOURCE = Source(name="optimum", repositories=("huggingface/optimum-benchmark",), read=read, holds="generation")
