"""The state that a training resumes from: written whole or not at all, and checked before it is read."""

import io
import logging
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from gpucast.io.files import write_atomically
from gpucast.io.text import printable


class AtomicStateIO(TorchCheckpointIO):
    """Lightning's own writes to the temporary folder first, and copies from there if that is another filesystem."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_atomically(Path(path), content.getvalue())


def resumable(path: Path, weight_names: Iterable[str]) -> Path | None:
    """`path`, if it holds the state of a network with these weights. Any other file there is named and passed over."""
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            whole = archive.testzip() is None  # torch reads past a wrong checksum
        if whole and set(torch.load(path, weights_only=True)["state_dict"]) == set(weight_names):
            return path
        fault = "is from another version of gpucast" if whole else "is damaged"
    except Exception:  # what a torn archive raises depends on where it tore
        fault = "is damaged"
    logging.getLogger(__name__).warning(printable(f"{path} {fault}, so this network is trained from the start."))
    return None
