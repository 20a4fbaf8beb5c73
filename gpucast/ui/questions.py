"""From what a form holds to a command line and its answer. Nothing that a visitor types names a file or code."""

import re
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpucast.errors import GpucastError, check_choice
from gpucast.forecast.choice import GenerationChoice, StepChoice
from gpucast.forecast.grid import Progress
from gpucast.forecast.layouts import LISTED, find_layouts, layout_keywords
from gpucast.forecast.predict_generation import GenerationGrid
from gpucast.forecast.request import GENERATION_KEYWORDS, KEYWORDS
from gpucast.forecast.sweep import run_sweep
from gpucast.hardware.catalogue import list_devices
from gpucast.hardware.links import is_network_name, link_names
from gpucast.hardware.nodes import list_instances
from gpucast.io.text import printable
from gpucast.report import decisions
from gpucast.report.decision_page import decision_page
from gpucast.schema import Keyword, keywords_of

MAX_CONFIG_CHARACTERS = 200_000
MAX_POINTS = 500  # others wait while one question is answered
CONFIG_FILE, PRICE_FILE = "config.json", "prices.csv"
_SHOWN_LAYOUTS = 10
_NAME = re.compile(r"((timm|torchvision):)?\w[\w./-]{0,200}")
_OF_FACTORIES = ("input", "batch_dim")


class Form(NamedTuple):
    """What a tab's controls hold. An empty one stands for its keyword's default."""

    model: str
    config: str
    gpus: Sequence[str]
    prices: str  # as a price file would hold them
    values: Mapping[str, str | bool | None]


class Question(NamedTuple):
    title: str
    command: str
    keywords: Sequence[Keyword]
    listed: Sequence[str]  # those that take several values
    answer: Callable[[str, dict[str, Any], Progress], decisions.Decision]
    example: Form  # its keywords are the ones that are shown at first


def gpu_names() -> list[str]:
    return [*(device.name for device in list_devices() if not device.is_cpu), *list_instances()]


def answer(question: Question, form: Form, show: Progress = lambda what, done, total: None) -> tuple[str, str]:
    """Return the answer as HTML for the tab, and as a page of its own."""
    options, flags = _options(question, form)
    with tempfile.TemporaryDirectory() as folder:
        model = _model(form, Path(folder, CONFIG_FILE))
        if form.prices.strip():
            options["prices"] = Path(folder, PRICE_FILE)
            options["prices"].write_text(form.prices, "utf-8")
            flags += ["--prices", PRICE_FILE]

        def without_folder(text: str) -> str:
            return text.replace(str(Path(folder, "_"))[:-1], "")

        try:
            decision = question.answer(model, options, show)
        except GpucastError as error:
            raise GpucastError(without_folder(str(error))) from None
        for row in decision.table.rows:
            row["model"] = without_folder(row["model"])
        command = shlex.join(["gpucast", question.command, without_folder(model), *flags])
        part, page = (decision_page(decision, command, name) for name in ("decision_body.html", "decision.html"))
        return without_folder(part), without_folder(page)


def _model(form: Form, path: Path) -> str:
    if len(form.config) > MAX_CONFIG_CHARACTERS:
        raise GpucastError(f"The config is longer than the limit of {MAX_CONFIG_CHARACTERS:,} characters.")
    if form.config.strip():
        path.write_text(form.config, "utf-8")
        return f"hf:{path}"
    if not _NAME.fullmatch(name := (form.model or "").strip()) or name.endswith((".py", ".json")):
        raise GpucastError(
            f"{printable(name[:80])!r} is no model's name. Choose a built-in language model, type one of timm or "
            "torchvision, or paste a config. Files and factories are for the command line."
        )
    return name


def _options(question: Question, form: Form) -> tuple[dict[str, Any], list[str]]:
    """Return the keywords for the function, and the same as flags."""
    if not form.gpus:
        raise GpucastError("Choose at least one GPU.")
    for name in form.gpus:
        check_choice("gpu", name, gpu_names())
    options: dict[str, Any] = {"gpu": list(form.gpus)}
    flags, points = ["--gpu", ",".join(form.gpus)], len(form.gpus)
    for keyword in question.keywords:
        text = form.values.get(keyword.name)
        if text is True:
            options[keyword.name] = True
            flags.append(keyword.flag)
        elif keyword.kind is bool and text in ("on", "off"):
            options[keyword.name] = text == "on"
            flags.append(keyword.flag if text == "on" else f"--no-{keyword.flag[2:]}")
        elif text and (text := str(text).strip()):
            values = keyword.typed_values([text])
            _check_no_file(keyword.name, values)
            if len(values) > 1 and keyword.name not in question.listed:
                raise GpucastError(f"{keyword.name} takes one value here, not {text!r}.")
            options[keyword.name], points = (
                values if keyword.name in question.listed else values[0],
                points * len(values),
            )
            flags += [keyword.flag, text]
    if points > MAX_POINTS:
        raise GpucastError(f"That is {points:,} combinations. The page takes {MAX_POINTS}, and the command many more.")
    return options, flags


def _check_no_file(name: str, values: Sequence[str]) -> None:
    for value in values:
        if name == "link":
            check_choice(name, value, link_names())
        elif name == "network" and not is_network_name(value):
            raise GpucastError(f"Unknown network {value!r}. Give a kind and its speed, such as ethernet-10g.")


def _sweep(model: str, options: dict[str, Any], show: Progress) -> decisions.Decision:
    return decisions.of_sweep(run_sweep(model, show=show, **options))


def _layouts(model: str, options: dict[str, Any], show: Progress) -> decisions.Decision:
    if "gpus" not in options:
        raise GpucastError("Give gpus: the number of GPUs, or several numbers to compare.")
    decision = decisions.of_layouts(find_layouts(model, show=show, **options), _SHOWN_LAYOUTS, options)
    return decision._replace(sheet=lambda most: decision.sheet(None))


def _generation(model: str, options: dict[str, Any], show: Progress) -> decisions.Decision:
    names = [each.name for each in keywords_of(GenerationChoice) if each.name in options]
    choice = GenerationChoice(**{name: options.pop(name) for name in names})
    grid = GenerationGrid(model, options.pop("gpu"), None, options.pop("prices", None), choice, options)
    return decisions.of_generation(grid.answer_all(show), choice)


def _question(title: str, command: str, keywords: Sequence[Keyword], choice: type, *others: Any) -> Question:
    own = [each for each in keywords if each.name not in _OF_FACTORIES]
    listed = LISTED if command == "layouts" else [each.name for each in own if each.kind is not bool]
    chosen = [each for each in keywords_of(choice) if (command, each.name) != ("layouts", "fits")]
    return Question(title, command, [*own, *chosen], listed, *others)


_PRICES = "gpu,price_per_hour\nL4,0.70\nA100,1.50\nH100,3.00"
_L4, _A100, _H100 = "L4", "A100-SXM4-40GB", "H100-SXM"
_STEP = {"mode": "infer", "precision": "amp-fp16", "batch": "64", "size": "", "seq_len": "", "gpus": ""}
_TRAINING = {"gpus": "8", "seq_len": "4096", "global_batch": "64", "tokens": "1B", "framework": "", "lora": ""}
_SERVICE = {"prompt_tokens": "1024", "output_tokens": "256", "request_rate": "10", "replicas": "min"}
_SERVICE |= {"max_first_token_ms": "1000", "percentile": "99", "weights": "", "gpus": ""}
QUESTIONS = (
    _question(
        "Time a model", "sweep", KEYWORDS, StepChoice, _sweep, Form("resnet50", "", [_L4, _A100, _H100], _PRICES, _STEP)
    ),
    _question(
        "Train a language model",
        "layouts",
        layout_keywords(),
        StepChoice,
        _layouts,
        Form("llama-3.1-8b", "", [_A100, _H100], _PRICES, _TRAINING),
    ),
    _question(
        "Serve a language model",
        "generation",
        GENERATION_KEYWORDS,
        GenerationChoice,
        _generation,
        Form("qwen3-8b", "", [_L4, _A100, _H100], _PRICES, _SERVICE),
    ),
)
