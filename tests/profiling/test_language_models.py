"""The ways of training and generating that a crawl runs, on a small Llama and the CPU."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from waiting import HANG_S

from gpucast.dataset.load import load_generation
from gpucast.errors import GpucastError
from gpucast.generation import Generation
from gpucast.graph.lifetimes import Lifetimes
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.profiling.case import Case, make_case
from gpucast.profiling.crawl import Crawl
from gpucast.profiling.inventory import take_inventory
from gpucast.profiling.journal import open_journal
from gpucast.profiling.measure import measure
from gpucast.profiling.placement import configure_kernels, load_placed
from gpucast.profiling.plan import make_plan
from gpucast.profiling.step import GenerationStep
from gpucast.profiling.target import Target
from gpucast.profiling.worker import Workers
from gpucast.workload import Precision, Workload

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

CPU = Target(kind="cpu")
CONFIG = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
CONFIG |= {"num_hidden_layers": 2, "tie_word_embeddings": True}
NORMS, ADAPTERS = 5 * 32, 2 * 4 * (4 * 64 + 3 * 96)
PARAMETERS = 128 * 32 + 2 * (4 * 32 * 32 + 3 * 32 * 64) + NORMS


@pytest.fixture(autouse=True)
def restored_switches():
    with torch.backends.cudnn.flags(enabled=True), torch.random.fork_rng(devices=[]):
        yield
        configure_kernels(Precision())


def llama(**options):
    case = make_case(json.dumps(CONFIG), {"mode": "train", "seq_len": 16, "batch": 2, **options})
    return replace(case, recipe=replace(case.recipe, model="transformers:llama"))


@pytest.fixture(scope="module")
def on_two_ranks():
    with closing(Workers(2, {"GLOO_SOCKET_IFNAME": "lo"})) as workers:

        def call(function, case, *arguments):
            target = Target(kind="cpu", threads=1)
            workers.call("gpucast.profiling.measure:prepare", case, target, workers.rendezvous, timeout_s=HANG_S)
            return workers.call(function, case, *arguments, timeout_s=HANG_S)

        yield call


SPLIT = (PARAMETERS + NORMS) / 2


@pytest.mark.parametrize(
    ("options", "weight_bytes", "state_bytes", "arithmetic"),
    [
        ({"strategy": "zero1", "optimizer": "adamw-fused"}, 4 * PARAMETERS, 4 * PARAMETERS, "float32"),
        ({"strategy": "zero2", "recompute": "selective"}, 2 * PARAMETERS, 4 * PARAMETERS, "float32"),
        ({"strategy": "hsdp", "precision": "mixed-fp16"}, 2 * PARAMETERS, 4 * PARAMETERS, "float16"),
        ({"precision": "mixed-bf16", "accumulate": 2}, 4 * PARAMETERS, 8 * PARAMETERS, "bfloat16"),
        ({"lora": 4, "recompute": "full"}, 4 * (PARAMETERS + ADAPTERS), 8 * ADAPTERS, "float32"),
        ({"strategy": "fsdp", "lora": 4, "precision": "bf16"}, PARAMETERS + 2 * ADAPTERS, 4 * ADAPTERS, "bfloat16"),
        ({"tensor_parallel": 2, "recompute": "full"}, 4 * SPLIT, 8 * SPLIT, "float32"),
        ({"strategy": "tensor", "precision": "mixed-bf16"}, 4 * SPLIT, 8 * SPLIT, "bfloat16"),
    ],
    ids=str,
)
def test_each_rank_holds_its_share_and_finds_the_same_loss(
    on_two_ranks, options, weight_bytes, state_bytes, arithmetic
):
    held = on_two_ranks("profiling_models:after_one_step", llama(gpus=2, **options))
    plain = on_two_ranks("profiling_models:after_one_step", llama(gpus=2))
    assert (held["weight_bytes"], held["arithmetic"]) == (weight_bytes, f"torch.{arithmetic}")
    assert held["state_bytes"] == pytest.approx(state_bytes, rel=0.05)  # ZeRO 1 deals out whole tensors
    draws_the_same = not options.keys() & {"lora", "precision"}
    assert held["loss"] == pytest.approx(plain["loss"], rel=1e-5 if draws_the_same else 0.02)


def test_a_split_model_is_timed(on_two_ranks):
    for mode in ("train", "infer"):
        case = llama(gpus=2, tensor_parallel=2, mode=mode)
        result = on_two_ranks("gpucast.profiling.measure:measure", case, CPU, 0.01)
        assert result.status == "ok" and result.forward_ms > 0


def test_one_device_keeps_master_weights_too():
    try:
        assert measure(llama(precision="mixed-bf16"), CPU, 0.01).optimizer_ms > 0
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "options", [{"recompute": "full"}, {"recompute": "selective", "attention": "eager"}, {"lora": 4}], ids=str
)
def test_the_predicted_peak_is_that_of_the_real_step(options):
    case = llama(seq_len=128, optimizer="adamw-fused", **options)
    predicted = Lifetimes(build_graph(case.recipe, case.workload)).peak(2).allocated_bytes
    assert predicted == pytest.approx(measure(case, CPU, 0.001).peak_allocated_bytes, rel=0.05)


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_prefill_reads_the_prompt_and_each_later_pass_one_token(model_type):
    config = CONFIG if model_type == "llama" else {"d_model": 16, "d_ff": 16, "num_layers": 1, "vocab_size": 128}
    recipe = Recipe(model=f"transformers:{model_type}", config=json.dumps(config))
    generation = Generation(prompt_tokens=12, output_tokens=4, engine="transformers")
    step = GenerationStep(
        Case(recipe, Workload(batch=3, precision="bf16"), generation), generation, torch.device("cpu")
    )
    events = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and len(module.weight) == 128:
            events.append(tuple(inputs[0].shape))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        step(events.append)
    prefill = [(3, 12)] if model_type == "llama" else [(3, 12), (3, 1)]
    assert events == [*prefill, "prefill", (3, 1), (3, 1), (3, 1), "decode"]


def test_a_crawl_writes_rows_of_generated_tokens_and_resumes(tmp_path, spec):
    flags = {"models": "transformers:llama", "config": CONFIG, "prompt_tokens": 8, "output_tokens": "1,3"}
    plan, found = make_plan(flags | {"gpu": str(spec)}), take_inventory(Target(kind="cpu", threads=1), 1)
    for resumed in (0, 2):
        with open_journal(tmp_path / "runs.jsonl") as journal:
            crawl = Crawl(plan, journal, lambda *_: None)
            for case in crawl.waiting(found, None):
                crawl.record(found, case, measure(case, CPU, 0.001))
        assert crawl.tally.resumed == resumed
    one, three = load_generation([str(tmp_path / "runs.jsonl")])
    assert (three.generation.engine, three.generation.engine_version) == ("transformers", transformers.__version__)
    assert (three.generation.output_tokens, three.workload.precision) == (3, "bf16")
    assert one.token_ms is None and 0 < one.first_token_ms <= one.latency_ms
    assert min(three.first_token_ms, three.token_ms) > 0 and three.peak_allocated_bytes > 2 * PARAMETERS


@pytest.mark.parametrize(("library", "allowed"), [("flash2", [True, False]), ("cudnn", [False, True])])
def test_a_named_attention_library_is_the_only_kernel_allowed(library, allowed):
    cuda = torch.backends.cuda
    configure_kernels(Precision(), library)
    assert [cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled()] == allowed
    assert not (cuda.math_sdp_enabled() or cuda.mem_efficient_sdp_enabled())
    configure_kernels(Precision())
    assert cuda.math_sdp_enabled() and cuda.mem_efficient_sdp_enabled()


def test_a_model_computes_the_same_under_flash2_unless_it_needs_a_window():
    def logits(attention, model="llama", **fields):
        torch.manual_seed(0)
        case = llama(attention=attention)
        recipe = replace(case.recipe, model=f"transformers:{model}", config=json.dumps(CONFIG | fields))
        module, _, inputs = load_placed(replace(case, recipe=recipe), torch.device("cpu"))
        return module(**inputs).logits

    torch.testing.assert_close(logits("flash2"), logits("explicit"))
    with pytest.raises(GpucastError, match="take no window"):
        logits("flash2", "mistral", sliding_window=4, num_key_value_heads=2)


def test_a_crawl_refuses_flash3_by_name():
    with pytest.raises(GpucastError, match="cannot run the attention flash3"):
        llama(attention="flash3")
