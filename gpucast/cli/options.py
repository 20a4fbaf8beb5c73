"""The flags that several commands share, each named as the keyword of `gpucast.predict` that it sets."""

import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from gpucast.errors import GpucastError
from gpucast.schema import Keyword

Command = Callable[..., None]

Model = Annotated[
    str,
    typer.Argument(help="NAME, timm:NAME, torchvision:NAME, hf:ID, hf:config.json, file.py:factory or module:factory."),
]
Gpu = Annotated[str, typer.Option(help="A name from `gpucast hardware`, an instance type, or a spec file.")]
Prices = Annotated[Path | None, typer.Option(help="A file of gpu and price_per_hour, for the costs.")]
Checkpoint = Annotated[str | None, typer.Option(help="A checkpoint folder. Default: the packaged one.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def several(text: str) -> Any:
    return typer.Option(help=f"{text} Several, with commas.")


def split_values(texts: list[str] | None) -> list[str]:
    """The distinct values of a flag that can be repeated and takes commas."""
    return list(dict.fromkeys(part.strip() for text in texts or () for part in text.split(",")))


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise GpucastError(f"The plot's name must end in .png, .svg or .pdf, not {path}.")


def keyword_flags(keywords: Iterable[Keyword], several: bool = False) -> Callable[[Command], Command]:
    """Give a command that ends in `**options` a flag for each keyword. It receives those that the user gave.

    Args:
        keywords: Those that the command takes.
        several: Each flag with a value takes several, with commas or repeated, and the command gets a list.
    """
    by_name = {keyword.name: keyword for keyword in keywords}

    def add(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            for name, keyword in by_name.items():
                value = values.pop(name)
                if value is not None and value != [] and (value is not False or keyword.default is None):
                    values[name] = keyword.typed_values(value) if several else value
            command(**values)

        signature = inspect.signature(command)
        parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters += [_parameter(keyword, several) for keyword in by_name.values()]
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return add


def _parameter(keyword: Keyword, several: bool) -> inspect.Parameter:
    sentences = [keyword.help]
    if keyword.choices:
        sentences.append(f"One of {', '.join(keyword.choices)}.")
    if keyword.default and "Default" not in keyword.help:
        sentences.append(f"Default: {keyword.default}.")
    kind: Any = str if keyword.read and keyword.kind is not tuple else keyword.kind
    if kind is tuple or (several and kind is not bool):
        sentences.append("Repeat it for more." if kind is tuple else "Several, with commas.")
        kind = list[str]
    if kind is bool and keyword.default is None:  # it can be on, off or left open
        option = typer.Option(f"{keyword.flag}/--no-{keyword.flag[2:]}", help=" ".join(sentences))
        return inspect.Parameter(
            keyword.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[bool | None, option]
        )
    option = typer.Option(keyword.flag, help=" ".join(sentences))
    annotation: Any = Annotated[kind if kind is bool else kind | None, option]
    return inspect.Parameter(
        keyword.name, inspect.Parameter.KEYWORD_ONLY, default=False if kind is bool else None, annotation=annotation
    )
