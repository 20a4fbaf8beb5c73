"""Recipes for the timm models that benchmarks name, under whichever version of timm they ran."""

import json
from functools import cache

from gpucast.dataset.families import current_timm_name, timm_family
from gpucast.dataset.source import LeftOut
from gpucast.models.recipe import Attention, FastNorm, Recipe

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
_FAMILIES_WITH_OWN_NORMS = frozenset(
    """beit coat convit convnext csatv2 davit deit edgenext eva focalnet gcvit hiera hieradet_sam2 mambaout maxxvit
    metaformer mobilenetv5 mobilevit mvitv2 naflexvit nest pvt_v2 rdnet resnetv2 shvit tiny_vit vision_transformer
    vision_transformer_hybrid vision_transformer_sam vitamin""".split()  # noqa: SIM905
)
# Up to timm 1.0.9 these used PyTorch's layer norm, which --fast-norm does not reach.
_ONCE_PLAIN_LAYER_NORMS: dict[str, FastNorm] = {
    "deit": "none",
    "vision_transformer": "none",
    "vision_transformer_hybrid": "group",
    "vitamin": "none",
}


def fast_norms(name: str, old_timm: bool) -> FastNorm:
    """What `benchmark.py --fast-norm` changes in a model that timm has."""
    family = timm_family(name.partition(".")[0])
    if old_timm and family in _ONCE_PLAIN_LAYER_NORMS:
        return _ONCE_PLAIN_LAYER_NORMS[family]
    return "all" if family in _FAMILIES_WITH_OWN_NORMS or name.endswith(("_gn", "_ln")) else "none"


@cache
def timm_recipe(
    name: str, size: int | None, *, attention: Attention = "fused", reparameterized: bool = False
) -> Recipe | None:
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
        attention="fused" if family in _FAMILIES_WITHOUT_ATTENTION else attention,
        reparameterize=reparameterized and can_fuse,
    )


def _classes(name: str) -> int | None:
    from timm.models import get_pretrained_cfg

    try:
        config = get_pretrained_cfg(name)
    except RuntimeError:  # timm has dropped the tag
        return None
    return config.num_classes if config else None
