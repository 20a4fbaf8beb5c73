"""Hand-made tables of language models: serving measurements, and training steps with their keywords."""

import json
from dataclasses import replace

import openpyxl
import pytest

from gpucast import GpucastError
from gpucast.dataset.load import load_generation, load_measurements
from gpucast.dataset.rows import from_row, to_row
from gpucast.dataset.user_measurements import read_measurements
from gpucast.generation import Generation
from gpucast.workload import Workload

SERVING = (
    "model,gpu,engine,prompt_tokens,output_tokens,concurrency,first_token_ms,token_ms\n"
    "llama-3.1-8b,L40S,vllm,1024,256,16,250,31.25\n"
)


@pytest.fixture
def read(tmp_path):
    def read_content(content):
        (tmp_path / "runs.csv").write_text(content, encoding="utf-8")
        return read_measurements(tmp_path / "runs.csv")

    return read_content


def test_a_serving_table(read):
    (row,) = read(SERVING)
    assert row.generation == Generation(prompt_tokens=1024, output_tokens=256, engine="vllm", steady=True)
    assert row.workload == Workload(batch=16, precision="bf16")
    assert (row.first_token_ms, row.token_ms, row.latency_ms, row.scored_ms) == (250, 31.25, None, 31.25)
    assert from_row(json.loads(json.dumps(to_row(row)))) == row


@pytest.mark.parametrize(
    "content",
    [
        "Model;GPU;Backend;ISL;OSL;Max concurrency;TTFT (s);TPOT (ms/token)\n"
        "Llama-3.1-8B;L40S;vLLM;1.024;256;16;0,25;31,25",
        SERVING.replace("prompt_tokens,output_tokens", "Input (tokens),Output length"),
        SERVING.replace("first_token_ms,token_ms", "Time to first token (ms),Time per output token (ms)"),
        SERVING.replace("first_token_ms,token_ms", "TTFT,ms/token").replace("250", "0.25 s"),
        SERVING.replace(
            "first_token_ms,token_ms", "median_ttft_ms,mean_ttft_ms,p99_ttft_ms,median_itl_ms,mean_tpot_ms"
        ).replace("250,", "200,250,900,22,"),
        SERVING.replace("gpu,", "gpu,Quantization,KV cache dtype,TP,").replace("L40S,", "L40S,None,auto,1,"),
    ],
)
def test_a_serving_table_as_people_and_benchmarks_write_it(read, content):
    assert read(content) == read(SERVING)


def test_one_cell_may_give_two_keys(read):
    table = SERVING.replace("engine", "tp,quantization,engine").replace("vllm", "2,GPTQ-Int8,TRT-LLM v1.2.0rc6")
    (row,) = read(table)
    assert (row.generation.engine, row.generation.engine_version) == ("tensorrt-llm", "1.2.0rc6")
    assert (row.workload.weights, row.timing.kernel_library) == ("int8", "gptq")
    assert (row.workload.gpus, row.workload.tensor_parallel) == (2, 1)
    (row,) = read(SERVING.replace("engine", "engine,version,precision").replace("vllm", "vllm,0.10,FP8"))
    assert (row.generation.engine_version, row.workload.precision, row.workload.weights) == ("0.10", "bf16", "fp8")


def test_only_a_median_gap_leaves_out_other_requests_prefills(read):
    assert read(SERVING.replace(",token_ms", ",Median ITL (ms)"))[0].generation.median_gap
    assert not read(SERVING.replace(",token_ms", ",Mean ITL (ms)"))[0].generation.median_gap


def test_a_rate_counts_the_output_of_all_requests(read):
    (row,) = read(SERVING.replace(",token_ms", ",Output token throughput (tok/s)").replace("31.25", "512"))
    assert (row.latency_ms, row.token_ms) == (8000, None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vllm", "", "line 2: .* needs engine too"),
        ("vllm", "ollama", "Unknown engine"),
        ("1024", "", "needs prompt_tokens too"),
        (",16,", ",,", "one of a batch, .* a concurrency and a request_rate"),
        (",16,", ",0,", "concurrency must be"),
        (",token_ms", ",TPOT", "token has no unit"),
        ("first_token_ms", "token_s", "given twice"),
        ("31.25", "0", "token_ms must be a number above 0"),
        ("vllm", "transformers", "one batch at a time"),
        ("250,31.25", ",", "has no time"),
    ],
)
def test_a_bad_serving_table_names_its_cause(read, old, new, message):
    with pytest.raises(GpucastError, match=message):
        read(SERVING.replace(old, new))


def test_steps_and_generated_tokens_are_loaded_apart(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_text(
        "model,gpu,batch,engine,isl,osl,latency_ms\nhf:net,T4,8,,,,30\nhf:chat,T4,8,transformers,16,32,900\n"
    )
    assert [row.latency_ms for row in load_measurements([str(path)])] == [30]
    assert [row.latency_ms for row in load_generation([str(path)])] == [900]


def test_a_workbook_is_read_as_its_table_is(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the model"])
    sheet = book.create_sheet()
    sheet.append(["Serving runs"])
    sheet.append(["Model", "GPU", "Engine", "ISL", "OSL", "Concurrency", "TTFT\n(s)", "TPOT (ms)"])
    sheet.append(["llama-3.1-8b", "L40S", "vLLM", 1024, 256, 16, 0.25, 31.25])
    sheet.append([None, "L40S", "vLLM", 1024, 256, 16, 1.125, 31.25])
    sheet.merge_cells("A3:A4")
    book.save(tmp_path / "runs.xlsx")
    (row,) = read(SERVING)
    assert read_measurements(tmp_path / "runs.xlsx") == [row, replace(row, first_token_ms=1125)]
    (tmp_path / "runs.xlsx").write_text(SERVING)
    with pytest.raises(GpucastError, match="not an Excel workbook"):
        read_measurements(tmp_path / "runs.xlsx")


@pytest.mark.parametrize("targets", ["q_proj v_proj", '"q_proj, v_proj"', "\"['q_proj', 'v_proj']\"", "q_proj;v_proj"])
def test_the_keywords_of_training_as_people_spell_them(read, targets):
    (row,) = read(
        "model,gpu,mode,batch,gpus,TP,strategy,precision,optimizer,LoRA rank,lora_targets,weights,attention,"
        "Gradient checkpointing,fused_kernels,sequence_parallel,host,time_s\n"
        f"llama-3.1-8b,H100,train,2,8,2,ZeRO-3,Mixed BF16,adamw_torch_fused,16,{targets},NF4,SDPA,TRUE,yes,yes,1.5,2\n"
    )
    assert row.recipe.attention == "fused"
    assert row.workload == Workload(
        **{"mode": "train", "batch": 2, "gpus": 8, "tensor_parallel": 2, "strategy": "zero3", "host": "1.5"},
        **{"precision": "mixed-bf16", "optimizer": "adamw-fused", "lora": 16, "lora_targets": ("q_proj", "v_proj")},
        **{"weights": "nf4", "recompute": "full", "fused_kernels": True, "sequence_parallel": True},
    )
    assert from_row(json.loads(json.dumps(to_row(row)))) == row


def test_a_global_batch_gives_the_passes_and_tokens_give_the_time(read):
    table = (
        "model,gpu,mode,seq_len,batch,global_batch,gpus,tp,lora,tokens/s\nllama-3.1-8b,H100,train,1000,2,64,8,2,0,32000"
    )
    (row,) = read(table)
    assert (row.workload.batch, row.workload.accumulate, row.workload.lora, row.latency_ms) == (2, 8, None, 2000)
    assert read(table.replace(",2,64", ",,64"))[0].workload.batch == 16
    with pytest.raises(GpucastError, match="global_batch is 64, but the other columns give 32"):
        read(table.replace("lora", "accumulate").replace(",0,", ",4,"))


def test_a_median_first_token_is_recorded_as_one(read):
    [row] = read(SERVING.replace("first_token_ms", "TTFT p50 (ms)"))
    assert (row.first_token_ms, row.generation.first_token_statistic) == (250, "median")
