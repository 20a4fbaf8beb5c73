"""What the importers of generated tokens share."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut
from gpucast.graph.models.architectures import find_architecture
from gpucast.graph.recipe import Attention

# The longest context for which vLLM replayed a CUDA graph by default, until version 0.8.
GRAPHED_TOKENS = 8192


def model_keys(name: str, attention: Attention = "fused") -> dict[str, Any]:
    """A measurement's recipe and split keys. Models with equal layers, width and cached heads are one architecture."""
    found = find_architecture(name)
    sizes = found.fields
    cached_heads = sizes.get("num_key_value_heads", sizes["num_attention_heads"])
    return {
        "recipe": found.recipe(attention=attention),
        "architecture": f"{sizes['num_hidden_layers']}/{sizes['hidden_size']}/{cached_heads}",
        "family": found.model_type,
    }


def setup(row: Measurement) -> tuple[object, ...]:
    """Return a key that is equal for two runs of the same thing."""
    return row.system, row.recipe, row.workload, row.device, row.timing, row.generation


def first_runs(rows: Iterable[Measurement | LeftOut]) -> Iterator[Measurement | LeftOut]:
    """Yield each set-up once, so that one which was run again does not count twice."""
    seen = set()
    for row in rows:
        if isinstance(row, LeftOut):
            yield row
        elif (key := setup(row)) in seen:
            yield LeftOut("the row repeats another's settings")
        else:
            seen.add(key)
            yield row
