import inspect
import re
from dataclasses import replace

import pytest

import gpucast
from gpucast.forecast.request import KEYWORDS
from gpucast.schema import Rule, cache_key, keywords_of
from gpucast.workload import PRECISIONS, STRATEGIES, Mesh, Workload

PARAMETERS = inspect.signature(gpucast.predict).parameters
BY_NAME = {each.name: each for each in KEYWORDS}


def test_predict_takes_the_schemas_keywords_with_their_defaults():
    assert set(PARAMETERS) == {"model", "gpu", "args", "kwargs", "prices", "checkpoint", *BY_NAME}
    # The batch's default depends on the model.
    assert [name for name, each in BY_NAME.items() if PARAMETERS[name].default != each.default] == ["batch"]


def test_predict_documents_each_argument():
    assert re.findall(r"(?m)^    ([a-z_]+): ", inspect.getdoc(gpucast.predict)) == list(PARAMETERS)


@pytest.mark.parametrize("command", ["predict", "sweep", "explain"])
def test_each_keyword_is_a_flag(cli, command):
    assert {each.flag for each in KEYWORDS} <= set(cli(command, "--help")[1].split())


def test_each_choice_resolves():
    assert set(BY_NAME["precision"].choices) == set(PRECISIONS)
    assert set(BY_NAME["strategy"].choices) == set(STRATEGIES)
    assert Workload(gpus=8, strategy="fsdp").mesh == Mesh(shard=8)
    assert [Workload(gpus=8, strategy=name).replicas for name in ("ddp", "dp", "fsdp", "tensor")] == [8, 8, 8, 1]


def test_the_strategy_takes_the_gpus_that_the_degrees_leave():
    def mesh(strategy, **degrees):
        return Workload(gpus=64, strategy=strategy, **degrees).mesh

    assert mesh("zero1", tensor_parallel=4, pipeline_parallel=2) == Mesh(shard=8, tensor=4, pipeline=2)
    assert mesh("hsdp") == Mesh(replicate=8, shard=8)
    assert mesh("hsdp", tensor_parallel=2) == Mesh(replicate=8, shard=4, tensor=2)
    assert mesh("pipeline", tensor_parallel=8) == Mesh(tensor=8, pipeline=8)
    with pytest.raises(gpucast.GpucastError, match="multiple of 3"):
        mesh("ddp", tensor_parallel=3)


def test_workloads_share_a_graph_unless_other_operators_run():
    def same(base=Workload(mode="train"), **change):  # noqa: B008
        return cache_key(base, "graph") == cache_key(replace(base, **change), "graph")

    assert same(batch=8, gpus=4, strategy="fsdp", compile=True, accumulate=2, precision="tf32")
    assert same(Workload(), optimizer="sgd")
    for change in ({"optimizer": "sgd"}, {"precision": "amp-bf16"}, {"channels_last": True}, {"mode": "infer"}):
        assert not same(**change)


@pytest.mark.parametrize("keyword", keywords_of(Workload), ids=lambda keyword: keyword.name)
@pytest.mark.parametrize("value", [-1, 1000.5, [1], {}])
def test_a_wrong_value_names_its_keyword(keyword, value):
    with pytest.raises(gpucast.GpucastError, match=keyword.name):
        Workload(**{keyword.name: value})


@pytest.mark.parametrize(
    ("kind", "written", "meant"),
    [(int, " 8 ", 8), (int, 8.0, 8), (float, "1e-3", 0.001), (float, 2, 2.0), (bool, "Yes", True), (str, 8.9, "8.9")],
)
def test_a_rule_reads_what_a_file_means(kind, written, meant):
    value = Rule.of("key", kind).parse(written)
    assert (value, type(value)) == (meant, kind)


@pytest.mark.parametrize(
    ("kind", "written"),
    [(int, 8.5), (int, True), (int, "1,024"), (int, float("inf")), (float, "nan"), (float, 10**400), (bool, 2)],
)
def test_a_rule_refuses_what_it_would_have_to_guess(kind, written):
    with pytest.raises(gpucast.GpucastError, match="key must be"):
        Rule.of("key", kind).parse(written)
