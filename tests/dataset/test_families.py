import pytest

from gpucast.dataset.families import split_keys
from gpucast.dataset.timm_models import timm_recipe
from gpucast.models.recipe import Recipe


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("resnet50.a1_in1k", ("resnet50", "resnet")),
        ("timm:tv_resnet50", ("resnet50", "resnet")),
        ("torchvision:resnet50", ("resnet50", "resnet")),
        ("timm:repvgg_a2", ("repvgg_a2", "byobnet")),
        ("squeezenet1_0", ("squeezenet1_0", "squeezenet")),
        ("transformers:gpt2", ("gpt2", "gpt2")),
        ("net.py:resnet50", ("net.py:resnet50", "net.py:resnet50")),
    ],
)
def test_split_keys(model, keys):
    assert split_keys(Recipe(model=model)) == keys


@pytest.mark.parametrize(
    ("torchvision", "timm"),
    [
        ("mnasnet1_0", "mnasnet_100"),
        ("mobilenet_v2", "mobilenetv2_100"),
        ("mobilenet_v3_large", "mobilenetv3_large_100"),
        ("vit_b_16", "vit_base_patch16_224"),
        ("regnet_y_128gf", "regnety_1280"),
        ("swin_v2_t", "swinv2_tiny_window8_256"),
        ("maxvit_t", "maxvit_tiny_tf_224"),
        ("inception_v3", "inception_v3"),
    ],
)
def test_twins_share_a_family(torchvision, timm):
    assert split_keys(Recipe(model=f"torchvision:{torchvision}"))[1] == split_keys(Recipe(model=f"timm:{timm}"))[1]


def test_a_local_config_gives_its_model_type(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert split_keys(Recipe(model=f"hf:{tmp_path / 'config.json'}")) == ("llama", "llama")


def test_a_variant_is_asked_for_only_where_it_changes_the_model():
    assert timm_recipe("resnet50", 224, attention="explicit", reparameterized=True) == Recipe(
        model="timm:resnet50", size=224
    )
    assert timm_recipe("repvgg_a2", 224, reparameterized=True).reparameterize
    assert timm_recipe("vit_base_patch16_224", 224, attention="explicit").attention == "explicit"
    assert timm_recipe("convnext_base.fb_in22k", 224).config == '{"num_classes": 21841}'
    assert timm_recipe("gluon_xception65", 299) is None
