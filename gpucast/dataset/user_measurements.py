"""A user's own measurements."""

import json
from pathlib import Path

from gpucast.dataset.record import Measurement
from gpucast.dataset.rows import from_row
from gpucast.userfiles import read_text


def read_measurements(path: Path, gpu: str | None = None) -> list[Measurement]:
    return [from_row(json.loads(line)) for line in read_text(path).splitlines()]
