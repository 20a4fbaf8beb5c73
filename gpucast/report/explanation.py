"""A predicted step and a forecast job as tables."""

from gpucast.forecast.job import JobForecast
from gpucast.forecast.phrases import duration
from gpucast.io.text import printable
from gpucast.parallel.axes import active_axes
from gpucast.recorder.tree import Part
from gpucast.report.time_tree import TreeColumns, amount, tree_rows, tree_table
from gpucast.workload import Workload

STEP_COLUMNS: TreeColumns = {
    "latency_ms": lambda part: f"{part.seconds * 1000:,.3f}",
    "flops": lambda part: amount(part.figures.get("flops")),
    "bytes": lambda part: amount(part.figures.get("bytes")),
}
JOB_COLUMNS: TreeColumns = {
    "seconds": lambda part: f"{part.seconds:,.3f}",
    "recorded_seconds": lambda part: f"{part.figures['recorded_seconds']:,.3f}" if part.figures else "",
}


def step_table(root: Part, depth: int, workload: Workload) -> str:
    return f"{tree_table(tree_rows(root, STEP_COLUMNS, depth), STEP_COLUMNS)}\n{rank_note(workload)}".rstrip()


def token_table(root: Part, depth: int) -> str:
    note = "The rows are what one GPU runs, with each layer summed over the blocks."
    return f"{tree_table(tree_rows(root, STEP_COLUMNS, depth), STEP_COLUMNS)}\n{note}"


def rank_note(workload: Workload) -> str:
    """Whose work the tree shows. Empty for one GPU."""
    text = ", ".join(filter(None, (axis.share_text(workload) for axis in active_axes(workload))))
    return f"The rows are what one GPU runs{f': {text}' * bool(text)}." if workload.gpus > 1 else ""


def job_table(job: JobForecast, depth: int) -> str:
    table = tree_table(tree_rows(job.tree, JOB_COLUMNS, depth, job_note), JOB_COLUMNS)
    return f"{printable(job.verdict)}\n{job_times(job)}\n\n{table}"


def job_times(job: JobForecast) -> str:
    low, high = map(duration, job.seconds_range)
    return (
        f"{job.samples:,} samples in {duration(job.seconds)} in place of {duration(job.recorded_seconds)}; "
        f"{low} to {high} over the step's 90% interval."
    )


def job_note(part: Part) -> str:
    return "predicted" if part.figures.get("predicted") else ""
