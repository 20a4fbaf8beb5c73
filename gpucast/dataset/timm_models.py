"""Recipes for the timm models that benchmarks name, under whichever version of timm they ran."""

import json
from functools import cache

from gpucast.dataset.families import current_timm_name, timm_family
from gpucast.dataset.source import LeftOut
from gpucast.graph.recipe import Recipe

NOT_IN_TIMM = LeftOut("the installed timm has no such model")

# A recipe asks for a variant only where that can change the model, so that sources share their graphs.
_REPARAMETERIZED_FAMILIES = frozenset(
    "efficientvim efficientvit_msra fastvit iformer lcnetv2 levit nextvit repghost repvit shvit tiny_vit".split()  # noqa: SIM905
)
_REPARAMETERIZED_PREFIXES = ("ghostnetv3", "mobileone", "repvgg")
_FAMILIES_WITHOUT_ATTENTION = frozenset(
    """convmixer convnext cspnet densenet dla dpn efficientnet focalnet ghostnet hardcorenas hrnet inception_resnet_v2
    inception_v3 inception_v4 mlp_mixer nasnet nfnet pnasnet regnet res2net resnest resnet resnetv2 rexnet selecsls
    senet sknet tresnet vgg vovnet xception xception_aligned""".split()  # noqa: SIM905
)


@cache
def timm_recipe(name: str, size: int | None, *, fused: bool = True, reparameterized: bool = False) -> Recipe | None:
    """The recipe under the current name, without a weights tag; None if timm has dropped the model."""
    current = current_timm_name(name)
    if current is None:
        return None
    architecture = current.partition(".")[0]
    family = timm_family(architecture)
    can_fuse = family in _REPARAMETERIZED_FAMILIES or architecture.startswith(_REPARAMETERIZED_PREFIXES)
    # A tag can change the width of the classifier, which for ImageNet-22k is a good part of a small model.
    classes = _classes(current)
    return Recipe(
        model=f"timm:{architecture}",
        size=size,
        config=json.dumps({} if classes in (None, _classes(architecture)) else {"num_classes": classes}),
        attention="fused" if fused or family in _FAMILIES_WITHOUT_ATTENTION else "explicit",
        reparameterize=reparameterized and can_fuse,
    )


def _classes(name: str) -> int | None:
    from timm.models import get_pretrained_cfg

    try:
        config = get_pretrained_cfg(name)
    except RuntimeError:  # timm has dropped the tag
        return None
    return config.num_classes if config else None
