"""NeMo's summary of July 2024: dense models in FP8 on H100 GPUs, as tokens per second and GPU."""

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.source import LeftOut, Rows
from gpucast.dataset.sources.nvidia.runs import UNKNOWN_ADAPTERS, recipe_of, step_ms_of, tuned_run
from gpucast.io.document_tables import markdown_rows


def read(file: PinnedFile) -> Rows:
    text = file.path.read_text("utf-8")
    if file.name.endswith("long_sequence.md"):
        runs = sum(table.partition("</tbody>")[0].count("<tr>") for table in text.split("<tbody>")[1:])
        yield LeftOut("only TFLOP/s are given, by a formula that is not stated", runs)
        return
    for _, row in markdown_rows(text):
        if row.get("Task") == "LoRA":
            yield UNKNOWN_ADAPTERS
            continue
        gpus, seq_len = int(row["#-GPUs"]), int(row.get("Sequence Length") or row["Packed Sequence Length"])
        step_ms = step_ms_of(float(row["Tokens / sec / GPU"]), int(row["GBS"]), seq_len, gpus)
        recipe = recipe_of(row["Model"], seq_len)
        yield tuned_run("nemo-24.07", recipe, "H100-SXM", gpus, row, step_ms, precision="mixed-fp8")
