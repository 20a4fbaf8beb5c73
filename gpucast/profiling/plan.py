"""What to crawl: flags or a plan file, checked and expanded into cases."""

import itertools
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpucast.errors import GpucastError, check_version
from gpucast.io.numbers import split_list
from gpucast.io.settings import SETTINGS_SUFFIXES, check_keys, read_settings, with_plain_keys
from gpucast.models.names import find_image_model, list_image_models, split_name, with_usual_size
from gpucast.models.recipe import Recipe
from gpucast.profiling.case import CASE_KEYWORDS, REQUEST_KEYWORDS, Case, Limits, make_case
from gpucast.profiling.target import Target, parse_target
from gpucast.profiling.worker import WorkerFailure, Workers
from gpucast.schema import Keyword, Rule

PLAN_VERSION = 1
MAX_CASES = 200_000
MAX_SECONDS = 7 * 86_400
_IMPORT_SECONDS = 30

# The batch changes most often, since that alone never needs a new worker.
_KEYWORDS = {keyword.name: keyword for keyword in sorted(CASE_KEYWORDS, key=lambda each: each.affects == "batch")}
_GROUP_KEYS = ("models", "config", *_KEYWORDS)
_RULES = {
    **{
        key: Rule.of(key, float, most=MAX_SECONDS, unit="seconds")
        for key in ("timeout", "max_seconds", "total_seconds")
    },
    **{key: Rule.of(key, kind) for key, kind in (("threads", int), ("gpu", str), ("source", str))},
}
_CRAWL_KEYS = ("version", "group", "device", *_RULES)
_VISION = {"any", "timm", "torchvision"}
# The keywords that only the models of some libraries take.
_TAKEN_BY = {
    "size": {*_VISION, "hf", "transformers"},
    "seq_len": {"hf", "transformers"},
    "head": {"hf", "transformers"},
    "steps": {"hf"},
    "input": {"factory"},
    "batch_dim": {"factory"},
}


@dataclass(frozen=True, kw_only=True, slots=True)
class CrawlPlan:
    cases: tuple[Case, ...]
    target: Target
    limits: Limits
    deadline_s: float  # when the crawl stops, on the clock of `time.monotonic`
    gpu: str | None  # a name or spec file that describes the device
    source: str


def make_plan(flags: Mapping[str, Any], path: Path | None = None) -> CrawlPlan:
    """The cases to measure, and where and for how long. The time that `total_seconds` allows starts now.

    Args:
        flags: Values by the keys of a plan. One that is not None replaces the file's value, in every group.
        path: A plan file.
    """
    started_s = time.monotonic()
    given = {key: value for key, value in flags.items() if value is not None}
    check_keys(given, (*_CRAWL_KEYS, *_GROUP_KEYS), "The crawl")
    written = _read_plan(path) if path else {}
    settings = written | given
    own = {key: rule.parse(settings[key]) for key, rule in _RULES.items() if key in settings}
    target = parse_target(settings.get("device", "auto"), own.get("threads"))
    deadline_s = started_s + own.get("total_seconds", math.inf)
    limits = Limits(**{key: own[key] for key in ("timeout", "max_seconds") if key in own})

    cases: dict[Case, None] = {}
    for group in written.get("group") or [{}]:
        cases |= dict.fromkeys(_expand(written | group | given, limits, deadline_s, room=MAX_CASES - len(cases)))
    return CrawlPlan(
        cases=tuple(sorted(cases, key=lambda case: case.processes)),
        target=target,
        limits=limits,
        deadline_s=deadline_s,
        gpu=own.get("gpu"),
        source=own.get("source", "crawl"),
    )


def _read_plan(path: Path) -> dict[str, Any]:
    plan = with_plain_keys(read_settings(path), path)
    check_version(plan.get("version"), PLAN_VERSION, path)
    check_keys(plan, (*_CRAWL_KEYS, *_GROUP_KEYS), path)
    groups = plan.get("group", [])
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise GpucastError(f"{path}: group must be a list of tables. In TOML, start each with [[group]].")
    plan["group"] = [with_plain_keys(group, path) for group in groups]
    for number, group in enumerate(plan["group"], 1):
        check_keys(group, _GROUP_KEYS, f"{path}, group {number}")
    return plan


def _expand(group: dict[str, Any], limits: Limits, deadline_s: float, room: int) -> Iterator[Case]:
    """A case for each model of the group and each combination of its values."""
    axes = {key: _values(keyword, group[key]) for key, keyword in _KEYWORDS.items() if key in group}
    combinations = math.prod(map(len, axes.values()))
    _check_room(combinations, room)
    config = _config_text(group.get("config", {}))
    # The options are checked first, since looking up the models takes seconds.
    templates = [
        make_case(config, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())
    ]
    patterns = _texts("models", group.get("models", []))
    if not patterns:
        raise GpucastError("Name the models to crawl, such as 'resnet*', or give a --plan with models.")
    models = dict.fromkeys(model for pattern in patterns for model in _find_models(pattern))
    _check_room(len(models) * combinations, room)
    libraries = {split_name(model)[0] for model in models}
    for key, takers in _TAKEN_BY.items():
        if key in group and not libraries & takers:
            raise GpucastError(f"None of these models takes {key}: {', '.join(patterns)}.")
    for model in models:
        library = split_name(model)[0]
        if library not in ("hf", "transformers") and any(each.name in group for each in REQUEST_KEYWORDS):
            raise GpucastError(f"A crawl generates tokens with Hugging Face models, and {model} is none.")
        unused = {key: _KEYWORDS[key].default for key, takers in _TAKEN_BY.items() if library not in takers}
        cases = [replace(one, recipe=replace(one.recipe, model=model, **unused)) for one in templates]
        if library in ("hf", "transformers"):
            sized = {recipe: _sized(recipe) for recipe in {one.recipe for one in cases}}
            cases = [replace(one, recipe=sized[one.recipe]) for one in cases]
        if library == "factory" and not group.keys() & {"batch", "global_batch"}:
            batch = _example_batch(cases[0].recipe, limits, deadline_s)
            cases = [replace(one, workload=replace(one.workload, batch=batch)) for one in cases]
        yield from cases


def _sized(recipe: Recipe) -> Recipe:
    try:
        return with_usual_size(recipe)
    except GpucastError:
        return recipe  # its cases will fail on the same config, and record why


def _example_batch(recipe: Recipe, limits: Limits, deadline_s: float) -> int:
    """The batch of a factory's own inputs. The user's code runs in a worker even for this."""
    with closing(Workers(deadline_s=deadline_s)) as workers:
        try:
            return workers.call(
                "gpucast.models.build:example_batch", recipe, timeout_s=limits.timeout + _IMPORT_SECONDS
            )
        except WorkerFailure:
            return 1  # its cases will fail in the same way, and record why


def _check_room(cases: int, room: int) -> None:
    if cases > room:
        raise GpucastError(f"The plan has more than {MAX_CASES:,} cases, the most that one crawl takes.")


def _texts(key: str, value: object) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(one, str) and one.strip() for one in values):
        raise GpucastError(f"{key} must be text or a list of text, not {value!r}.")
    return [str(one).strip() for one in values]


def _values(keyword: Keyword, value: object) -> list[Any]:
    """Return the values of a list, of a single value, or of text with commas as on the command line."""
    if keyword.kind is tuple:  # whose one value is a list
        return [tuple(_texts(keyword.name, value))]
    listed = split_list(value, keyword.name) if isinstance(value, str) else value
    values = list(listed) if isinstance(listed, list | tuple) else [listed]
    if not values or "" in values:
        raise GpucastError(f"{keyword.name} has an empty value: {value!r}.")
    return list(map(keyword.parse, values))


def _config_text(config: object) -> str:
    if not isinstance(config, dict):
        raise GpucastError(f"config must be a table of the model's settings, not {config!r}.")
    try:
        return json.dumps(config, sort_keys=True, default=str)
    except TypeError:
        raise GpucastError("The keys in config must all be text. Put quotes around the others.") from None


def _find_models(pattern: str) -> list[str]:
    library, name = split_name(pattern)
    if library == "any" and pattern.lower().endswith(SETTINGS_SUFFIXES):
        raise GpucastError(f"{pattern} is no model. A plan file goes after --plan.")
    if library not in _VISION:
        file = name.rpartition(":")[0] if library == "factory" else name
        if file.endswith((".py", ".json")) and not Path(file).expanduser().is_file():
            raise GpucastError(f"There is no file {file}.")
        return [_without_home(pattern)]
    # These import timm, which the other forms leave to the workers.
    if not set("*?[") & set(pattern):
        find_image_model(library, name)
        return [pattern]
    if found := list_image_models(pattern):
        return found
    raise GpucastError(f"No model matches {pattern!r}.")


def _without_home(model: str) -> str:
    """The path of a home folder names its user, and rows get shared."""
    return re.sub(rf"^(hf:)?{re.escape(os.path.expanduser('~'))}/", r"\1~/", model)  # noqa: PTH111 (never raises)
