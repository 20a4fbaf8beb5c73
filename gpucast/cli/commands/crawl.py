import json
import sys
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpucast.cli.options import Json, keyword_flags
from gpucast.io.text import printable
from gpucast.profiling.case import CASE_KEYWORDS, Case, CaseResult

if TYPE_CHECKING:
    from gpucast.profiling.crawl import Tally


@keyword_flags(CASE_KEYWORDS, several=True)
def command(
    models: Annotated[
        list[str] | None, typer.Argument(help="Models as `predict` takes them, or patterns such as 'resnet*'.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The file to append to, and to resume from.")] = Path("runs.jsonl"),
    plan: Annotated[Path | None, typer.Option(help="A TOML, YAML or JSON file with these options.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:N or rocm. Default: a GPU if there is one.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="The device's name or spec file. Default: as detected.")] = None,
    threads: Annotated[int | None, typer.Option(help="Threads of each process on the CPU. Default: all cores.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds before a case is given up. Default: 600.")] = None,
    max_seconds: Annotated[
        float | None, typer.Option(help="Seconds of repeats if a case is not stable before. Default: 3.")
    ] = None,
    total_seconds: Annotated[
        float | None, typer.Option(help="Seconds after which the whole crawl stops. Default: no limit.")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Measure the cases that failed before again.")] = False,
    ray: Annotated[str | None, typer.Option(help="The address of a Ray cluster to crawl on, or auto.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Measure models on this machine or a Ray cluster, for `calibrate` and `train`."""
    from gpucast.profiling.cluster import crawl_on_ray
    from gpucast.profiling.crawl import Crawl, crawl_locally
    from gpucast.profiling.journal import open_journal
    from gpucast.profiling.plan import make_plan

    where = {"device": device, "gpu": gpu, "threads": threads}
    seconds = {"timeout": timeout, "max_seconds": max_seconds, "total_seconds": total_seconds}
    checked = make_plan({"models": models or None} | where | seconds | options, plan)
    with open_journal(out) as journal:
        crawl = Crawl(checked, journal, _Progress(checked.deadline_s), retry)
        print(f"Crawling into {printable(str(out))}. Cases: {len(checked.cases):,}", file=sys.stderr)
        if ray is None:
            crawl_locally(crawl)
        else:
            crawl_on_ray(crawl, ray)
    _print_summary(crawl.tally, out, as_json)


class _Progress:
    """A line for each case, which reads the same in a terminal and in a batch job's log."""

    def __init__(self, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self._first_row_s: float | None = None

    def __call__(self, tally: "Tally", case: Case, outcome: CaseResult) -> None:
        if outcome.status == "ok":
            result = f"{outcome.latency_ms:,.2f} ms, spread {outcome.spread_ms:,.2f}"
            result += f", {outcome.token_ms:,.2f} ms a token" if outcome.token_ms else ""
        else:
            result = f"{outcome.status}: {(outcome.error or '')[:160]}"
        line = f"[{tally.done}/{tally.total}] {_describe(case)}: {result}{self._time_left(tally)}"
        print(printable(line), file=sys.stderr, flush=True)

    def _time_left(self, tally: "Tally") -> str:
        # The pace is taken from the first row on, which leaves the start-up out.
        if self._first_row_s is None:
            self._first_row_s = time.monotonic()
            return ""
        case_s = (time.monotonic() - self._first_row_s) / (tally.statuses.total() - 1)
        left_s = max(0, min(case_s * tally.left, self._deadline_s - time.monotonic()))
        return f" ({timedelta(seconds=round(left_s))} left)" if tally.left else ""


def _describe(case: Case) -> str:
    """The model, mode, precision and batch, and every other keyword that is not at its default."""
    workload = case.workload
    words = [case.recipe.model, workload.mode, workload.precision, f"batch {workload.batch}"]
    values = asdict(case.recipe) | asdict(workload)
    if requests := case.generation:
        words.append(f"prompt_tokens {requests.prompt_tokens} output_tokens {requests.output_tokens}")
    for keyword in CASE_KEYWORDS:
        value = values.get(keyword.name, keyword.default)
        if value != keyword.default and keyword.name not in ("mode", "precision", "batch"):
            shown = " ".join(value) if keyword.kind is tuple else value
            words.append(keyword.name if keyword.kind is bool else f"{keyword.name} {shown}")
    return " ".join(words)


def _print_summary(tally: "Tally", out: Path, as_json: bool) -> None:
    warnings = list(tally.warnings)
    if tally.unstable:
        warnings.append(
            f"{tally.unstable} of the times did not settle to 1%. An idle machine or a larger --max-seconds helps."
        )
    if tally.left:
        warnings.append(f"total_seconds ran out before {tally.left:,} of the cases. The same command resumes.")
    if as_json:
        counts = {"cases": tally.total, "resumed": tally.resumed, "statuses": tally.statuses}
        print(json.dumps({"out": str(out), **counts, "warnings": warnings}))
        return
    measured = ", ".join(f"{count:,} {status}" for status, count in tally.statuses.most_common())
    resumed = f"; {tally.resumed:,} were there already" if tally.resumed else ""
    print(printable(f"{out}: {measured or ('no new row' if tally.left else 'nothing to measure')}{resumed}"))
    for warning in warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
