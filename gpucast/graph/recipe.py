"""How to build a model and its inputs again, on any machine."""

from dataclasses import dataclass
from typing import Literal

from gpucast.errors import check_count

# Where no fused kernel applies, PyTorch falls back on float32 matmuls. Under "fused-half" they keep the inputs'
# precision, as they did before 2.5.
Attention = Literal["fused", "fused-half", "explicit"]
# Which of timm's own norm layers stay in half precision under autocast, as with its `--fast-norm`.
FastNorm = Literal["none", "group", "all"]

MAX_SIZE = 2**16
MAX_SEQ_LEN = 2**24


@dataclass(frozen=True, kw_only=True, slots=True)
class Recipe:
    """A model by name, with what changes its graph.

    Besides the forms that users type, `model` takes two that measurements need: `transformers:MODEL_TYPE`, a
    default config changed by `config`, and `op:NAME`, one operator whose dimensions are in `config`.
    """

    model: str
    size: int | None = None
    seq_len: int | None = None
    input: tuple[str, ...] = ()  # shapes such as "8x3x224x224", for a factory that returns a bare module
    head: str | None = None  # a transformers class name; None takes the config's own
    config: str = "{}"  # a JSON object with sorted keys: constructor arguments or config fields
    attention: Attention = "fused"
    fast_norm: FastNorm = "none"
    reparameterize: bool = False

    def __post_init__(self) -> None:
        if self.size is not None:
            check_count("size", self.size, MAX_SIZE)
        if self.seq_len is not None:
            check_count("seq_len", self.seq_len, MAX_SEQ_LEN)
