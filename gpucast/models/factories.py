"""Models from the user's own code: `file.py:factory` and `package.module:factory`."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gpucast.capture.blame import describe_error
from gpucast.capture.trace.example import Example
from gpucast.errors import GpucastError, suggest
from gpucast.models.project import Project

_DTYPES = {"float32": torch.float32, "int64": torch.int64, "int32": torch.int32, "bool": torch.bool}
_MAX_ELEMENTS = 2**40

_imported: dict[tuple[Path, str], Project] = {}  # the last import of each source that worked


def call_factory(model: str, shapes: tuple[str, ...], options: dict[str, Any], device: str) -> Example:
    """The module and inputs that the factory `model` makes when it is given `options`.

    `shapes` replace its inputs, with tensors on `device`. On any device but meta the module is going to be run, so
    its project's modules stay importable.
    """
    inputs = tuple(_input(shape, device) for shape in shapes)
    source, _, name = model.rpartition(":")
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise GpucastError(f"There is no file {source}.")
    key = Path.cwd(), source
    try:
        project = Project(source)
        result = _call(project, source, name, options)
    except GpucastError:
        # Code that registers an operator or a class with a library may bear only one import.
        if key not in _imported or _imported[key].is_edited():
            raise
        project = _imported[key]
        result = _call(project, source, name, options)
    _imported[key] = project
    if device != "meta":
        project.stay()
    module, *rest = result if isinstance(result, (tuple, list)) and result else (result,)
    if not isinstance(module, nn.Module) or len(rest) > 2 or (len(rest) == 2 and not isinstance(rest[1], Mapping)):
        raise GpucastError(
            f"{model} must return a module, (module, args) or (module, args, kwargs), not {type(result).__name__}."
        )
    if inputs:
        return Example(module, inputs, {})
    if not rest and getattr(module, "example_input_array", None) is None:
        raise GpucastError(f"{model} returns a module without inputs. Give their shapes, as in --input 8x3x224x224.")
    if len(rest) == 1 and isinstance(rest[0], Mapping):
        return Example(module, (), dict(rest[0]))
    args, kwargs = (*rest, None, None)[:2]
    return Example.of(module, args, kwargs)


def _call(project: Project, source: str, name: str, options: dict[str, Any]) -> Any:
    with project.entered():
        code = _guarded(f"Importing {source}", project.load)
        factory = getattr(code, name, None)
        if not callable(factory):
            raise GpucastError(f"{source} has no function {name!r}.{suggest(name, vars(code))}")
        return factory if isinstance(factory, nn.Module) else _guarded(f"{source}:{name}", lambda: factory(**options))


def _guarded(what: str, action: Callable[[], Any]) -> Any:
    try:
        return action()
    except (Exception, SystemExit) as error:
        raise GpucastError(f"{what} raised {describe_error(error)}") from error


def _input(text: str, device: str) -> Tensor:
    match = re.fullmatch(r"(\d{1,12}(?:x\d{1,12})*)(?::(\w+))?", text.strip().lower())
    shape = torch.Size(map(int, match[1].split("x"))) if match else torch.Size([0])
    if not match or 0 in shape or (match[2] or "float32") not in _DTYPES:
        raise GpucastError(
            f"Cannot read the input {text!r}. Write positive sizes as 8x3x224x224, or with a dtype as 8x128:int64 "
            f"({', '.join(_DTYPES)})."
        )
    if math.prod(shape) > _MAX_ELEMENTS:
        raise GpucastError(f"The input {text} has more than {_MAX_ELEMENTS:,} elements, which is the limit.")
    return (
        torch.ones(shape, dtype=_DTYPES[match[2]], device=device)
        if match[2] not in (None, "float32")
        else torch.rand(shape, device=device)
    )
