"""Predict a PyTorch model's step time, memory and throughput on GPUs you don't have.

Only the names listed here are public. They load on first use, because torch takes seconds to import.
"""

from importlib import import_module
from typing import Any

from gpucast.errors import GpucastError

_HOMES = {
    "GenerationPrediction": "gpucast.forecast.generation_prediction",
    "LatencyDataset": "gpucast.leaderboard.graphs",
    "Prediction": "gpucast.forecast.prediction",
    "RecorderCallback": "gpucast.recorder.callback",
    "explain": "gpucast.forecast.explain",
    "layouts": "gpucast.forecast.layouts",
    "phase": "gpucast.recorder.session",
    "predict": "gpucast.forecast.predict",
    "predict_generation": "gpucast.forecast.predict_generation",
    "record": "gpucast.recorder.session",
    "register_operator": "gpucast.capture.ops.registry",
    "sweep": "gpucast.forecast.sweep",
    "to_pyg": "gpucast.leaderboard.graphs",
}

__all__ = ["GpucastError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpucast' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
