"""Wording an exception from model code as one line that says where it arose."""

import sysconfig
import traceback
from pathlib import Path

_OURS = Path(__file__).parent.parent
_STANDARD = Path(sysconfig.get_path("stdlib"))


def location(error: BaseException) -> str:
    """The innermost line of the user's code, or else of a model library's, as " (FILE, line N)"."""
    users, libraries = "", ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = Path(frame.f_code.co_filename)
        if (
            _OURS in path.parents
            or path.name.startswith("<frozen")
            or frame.f_globals.get("__name__", "").split(".")[0] == "torch"
        ):
            continue
        if {"site-packages", "dist-packages"} & set(path.parts):
            libraries = f" ({path}, line {line})"
        elif _STANDARD not in path.parents:
            users = f" ({path}, line {line})"
    return users or libraries


def describe_error(error: BaseException) -> str:
    # PyTorch follows a missing kernel's name with pages of advice for its own developers.
    text = " ".join(str(error).split()).partition(" This could be because")[0][:400].rstrip(".")
    return f"{type(error).__name__}{': ' if text else ''}{text}{location(error)}."
