"""The size and the head that a Hugging Face model is given."""

import json

import pytest
import transformers

from gpucast.errors import GpucastError
from gpucast.models.build import build_graph
from gpucast.models.names import USUAL_SIDES, with_usual_size
from gpucast.models.recipe import Recipe
from gpucast.profiling.plan import make_plan
from gpucast.workload import Workload

BERT = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}


def bert(head):
    return build_graph(Recipe(model="transformers:bert", config=json.dumps(BERT), seq_len=8, head=head), Workload())


@pytest.mark.parametrize(
    ("head", "model_class"),
    [
        (None, "BertForMaskedLM"),
        ("none", "BertModel"),
        ("sequence-classification", "BertForSequenceClassification"),
        ("BertForQuestionAnswering", "BertForQuestionAnswering"),
    ],
)
def test_a_head_is_chosen_by_its_task_or_its_class(head, model_class):
    graph = bert(head)
    assert (graph.model_class, graph.seq_len, graph.size) == (model_class, 8, None)


def test_a_head_that_the_model_lacks_names_those_that_it_has():
    with pytest.raises(GpucastError, match=r"heads are .*masked-lm"):
        bert("object-detection")
    with pytest.raises(GpucastError, match="head is for the config of a Hugging Face model"):
        build_graph(Recipe(model="resnet18", head="none"), Workload())


@pytest.mark.parametrize("name", ["Detr", "RTDetr", "Segformer", "Mask2Former"])
def test_the_usual_sizes_are_those_of_the_image_processors(name):
    size = dict(getattr(transformers, f"{name}ImageProcessor")().size)
    model_type = getattr(transformers, f"{name}Config").model_type
    assert USUAL_SIDES[model_type] == (size.get("shortest_edge") or size["height"])
    assert set(USUAL_SIDES) <= set(transformers.CONFIG_MAPPING.keys())


@pytest.mark.parametrize(
    ("config", "processor", "size"),
    [
        ({"model_type": "detr"}, None, 800),
        ({"model_type": "detr"}, "[]", 800),
        ({"model_type": "detr"}, '{"size": {"shortest_edge": 600, "longest_edge": 1000}}', 600),
        (
            {"model_type": "dinov2"},
            '{"size": 256, "do_center_crop": true, "crop_size": {"height": 224, "width": 224}}',
            224,
        ),
        ({"model_type": "vit"}, None, None),
        ({"model_type": "qwen2_vl", "vocab_size": 9}, '{"size": {"shortest_edge": 3136}}', None),
    ],
)
def test_the_processor_beside_a_config_gives_its_size(tmp_path, config, processor, size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    if processor:
        (tmp_path / "preprocessor_config.json").write_text(processor)
    assert with_usual_size(Recipe(model=f"hf:{tmp_path}")).size == size
    assert with_usual_size(Recipe(model=f"hf:{tmp_path}", size=96)).size == 96


def test_a_crawl_records_the_usual_size_and_a_stored_recipe_keeps_its_own():
    assert make_plan({"models": "transformers:segformer"}).cases[0].recipe.size == 512
    assert build_graph(Recipe(model="transformers:segformer"), Workload()).size == 224


@pytest.mark.parametrize("name", ["facebook/detr-resnet-50", "config.json", "bert-base-uncased"])
def test_a_name_that_lacks_its_prefix_gets_the_hint(name):
    with pytest.raises(GpucastError, match=f"write hf:{name}"):
        build_graph(Recipe(model=name), Workload())
