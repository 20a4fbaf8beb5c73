"""How to build a model and its inputs again, on any machine."""

from dataclasses import dataclass
from typing import Literal, get_args

from gpucast.errors import GpucastError
from gpucast.schema import check_keywords, keyword

# Where no fused kernel applies, PyTorch falls back on float32 matmuls. Under "fused-half" they keep the inputs'
# precision, as they did before 2.5. A library's name allows its kernels alone.
Attention = Literal["fused", "fused-half", "explicit", "flash2", "flash3", "cudnn"]
# Which of timm's own norm layers stay in half precision under autocast, as with its `--fast-norm`.
FastNorm = Literal["none", "group", "all"]

MAX_SIZE = 2**16
MAX_SEQ_LEN = 2**24
MAX_STEPS = 200

ATTENTION_CHOICES = "fused (or sdpa, flash), explicit (or eager), or a library: flash2, flash3 or cudnn"
_ATTENTION_ALIASES = {"sdpa": "fused", "flash": "fused", "eager": "explicit"}
_ATTENTION_ALIASES |= {"flash_attention_2": "flash2", "flash_attention_3": "flash3"}


def _attention(name: object) -> str:
    """The one name of a kind of attention, which users may also call what transformers calls it."""
    kind = _ATTENTION_ALIASES.get(str(name), name)
    if not isinstance(kind, str) or kind not in get_args(Attention):
        raise GpucastError(f"Unknown attention {name!r}. Choose {ATTENTION_CHOICES}.")
    return kind


@dataclass(frozen=True, kw_only=True, slots=True)
class Recipe:
    """A model by name, with what changes its graph.

    Besides the forms that users type, `model` takes three that measurements need: `transformers:MODEL_TYPE` and
    `diffusers:CLASS`, a default config changed by `config`, and `op:NAME`, one operator with its dimensions there.
    """

    model: str
    size: int | None = keyword(None, "The image's side. Default: the model's own.", affects="model", most=MAX_SIZE)
    seq_len: int | None = keyword(
        None, "Tokens per sample. Default: the model's own.", affects="model", most=MAX_SEQ_LEN
    )
    input: tuple[str, ...] = keyword((), "An input's shape for a factory, such as 8x3x224x224.", affects="model")
    batch_dim: int | None = keyword(
        None,
        "Which dimension of the first input is the batch. Default: as the model uses it.",
        affects="model",
        least=0,
        most=63,
    )
    head: str | None = keyword(
        None,
        "A Hugging Face model's head: none, a task such as sequence-classification, or a class. Default: its config's.",
        affects="model",
    )
    steps: int | None = keyword(
        None,
        "Denoising steps, to price a diffusion pipeline's whole image. Default: one pass of the denoiser.",
        affects="model",
        most=MAX_STEPS,
    )
    config: str = "{}"  # a JSON object with sorted keys: constructor arguments or config fields
    attention: str = keyword("fused", f"How attention runs: {ATTENTION_CHOICES}.", affects="model", read=_attention)
    fast_norm: FastNorm = "none"
    reparameterize: bool = False
    eval_mode: bool = True  # False leaves the module in training mode for inference, so batch norm takes statistics

    def __post_init__(self) -> None:
        check_keywords(self)
