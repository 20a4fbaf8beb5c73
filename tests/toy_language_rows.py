"""Runs of tiny language models for the leaderboard's tests. Their times follow a formula, and are never reported."""

from functools import cache
from itertools import product

from gpucast.dataset.language_models import decoder_recipe, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.generation import Generation
from gpucast.hardware.catalogue import find_device
from gpucast.leaderboard.language import LanguageRows
from gpucast.training.corpus import corpus_with_failures
from gpucast.workload import Workload

SEQ_LEN, VOCABULARY = 64, 256
WIDTHS = (64, 128)  # in different folds of each split


def llama(hidden):
    sizes = {"num_hidden_layers": 2, "hidden_size": hidden, "intermediate_size": hidden, "vocab_size": VOCABULARY}
    return decoder_recipe("llama", SEQ_LEN, num_attention_heads=2, num_key_value_heads=2, **sizes)


def training_row(source="one", hidden=64, micro_batch=1, tensor_parallel=1, **measured):
    workload = training_workload(
        micro_batch=micro_batch, global_batch=2**16, gpus=2, tensor_parallel=tensor_parallel, precision="mixed-bf16"
    )
    measured = {"latency_ms": 5.0 * workload.accumulate} | measured
    return Measurement(
        source=source, system="a", recipe=llama(hidden), workload=workload, device=find_device("A100"), **measured
    )


def generation_row(hidden=64, gpu="A100", batch=1, **measured):
    return Measurement(
        source="lab",
        system=gpu,
        recipe=llama(hidden),
        workload=Workload(batch=batch, precision="bf16"),
        device=find_device(gpu),
        generation=Generation(prompt_tokens=16, output_tokens=8),
        architecture=f"2/{hidden}/2",
        **(measured or {"token_ms": 1 + batch / 10, "first_token_ms": 5.0 + batch}),
    )


@cache
def toy_language():
    training = [training_row(*case) for case in product(("one", "two"), WIDTHS, (1, 4), (1, 2))]
    training += [training_row(micro_batch=2**16, tensor_parallel=2, status="oom", latency_ms=None)]
    generation = [generation_row(*case) for case in product(WIDTHS, ("A100", "L4"), (1, 4))]
    generation += [generation_row(latency_ms=20.0), generation_row(peak_allocated_bytes=2**20)]
    return LanguageRows(corpus_with_failures(training), generation)
