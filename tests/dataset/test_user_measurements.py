import json

import pytest

from gpucast import GpucastError
from gpucast.dataset.load import load_measurements
from gpucast.dataset.user_measurements import read_measurements

CLEAN = (
    "model,gpu,batch,mode,precision,latency_ms\nresnet50,L4,1024,train,amp-fp16,1250.5\nvgg16,L4,8,infer,fp32,12.25\n"
)
LINE = json.dumps({"model": "resnet50", "gpu": "L4", "batch": 8, "latency_ms": 5.5, "repeats": 30}) + "\n"
TIMM = (
    "model,infer_samples_per_sec,infer_step_time,infer_batch_size,infer_img_size,"
    "train_samples_per_sec,train_step_time,train_batch_size,train_img_size,param_count\n"
    "resnet50,2560.0,100.0,256,224,512.0,250.0,128,224,25.56\n"
    "vgg16,1280.0,200.0,256,224,,,,,138.36\n"
)
TIMM_NAME = "benchmark-both-amp-nhwc-pt2100-cu128-rtx4090-dynamo.csv"


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="runs.csv", gpu=None):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return read_measurements(tmp_path / name, gpu)

    return read_content


def test_a_clean_table(tmp_path):
    (tmp_path / "runs.csv").write_text(CLEAN)
    first, second = load_measurements([str(tmp_path / "runs.csv")] * 2)
    assert (first.workload.batch, first.workload.mode, first.workload.precision) == (1024, "train", "amp-fp16")
    assert (first.latency_ms, first.device.name, first.source, second.family) == (1250.5, "L4", "user", "vgg")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffMy runs;;\n\nModel;GPU;Batch size;Mode;dtype;Latency (ms);Notes\n"
        "ResNet50;nvidia l4;1.024;Training;AMP;1.250,5;warm\n;;;;;;\nVGG16;L4;8;Inference;Float32;12,25;\n",
        CLEAN.replace("latency_ms", "Time per step (ms)").replace("batch", "Batch size (samples)"),
        CLEAN.replace("latency_ms", "Latency (ms/iter)"),
        CLEAN.replace("latency_ms", "s/it").replace("1250.5", "1.2505").replace("12.25", "0.01225"),
        CLEAN.replace("latency_ms", "Time [s]").replace("1250.5", "1.2505").replace("12.25", "0.01225"),
        CLEAN.replace("latency_ms", "time (µs)").replace("1250.5", "1250500").replace("12.25", "12250"),
        CLEAN.replace("latency_ms", "latency").replace("1250.5", "1.2505 s").replace("12.25", "12.25ms"),
        CLEAN.replace("latency_ms", "latency,unit").replace("1250.5", "1.2505,sec").replace("12.25", "12.25,ms"),
        CLEAN.replace("latency_ms", "Throughput (img/s)")
        .replace("1250.5", f"{1024 / 1.2505}")
        .replace("12.25", f"{8 / 0.01225}"),
    ],
)
def test_a_table_as_people_save_it(read, content):
    for saved, clean in zip(read(content), read(CLEAN), strict=True):
        assert (saved.recipe, saved.workload, saved.device) == (clean.recipe, clean.workload, clean.device)
        assert saved.latency_ms == pytest.approx(clean.latency_ms)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("latency_ms", "latency", "line 2: latency has no unit"),
        ("12.25", "0.01225", "line 3: vgg16 cannot run .* latency_s"),
        ("12.25", "12.25 s", "line 3: .* both ms and s"),
        ("12.25", "12.25 min", "line 3: The unit"),
        ("12.25", "", "line 3: The row has no time"),
        ("12.25", "-1", "line 3: latency_ms must be a number above 0"),
        ("12.25", "1e300", "line 3: latency_ms must be a number"),
        ("12.25", "OOM", "line 3: latency_ms must be a number"),
        (",8,", ",,", "line 3: The row has no batch"),
        (",8,", ",0,", "line 3: batch must be"),
        ("vgg16,L4", "vgg16,", "line 3: The row names no GPU"),
        ("vgg16,L4", "vgg16,L5", "line 3: Unknown GPU"),
        ("fp32", "int8", "line 3: Unknown precision"),
        ("precision", "precison", "Did you mean precision"),
        (CLEAN.partition("\n")[2], "", "holds no measurements"),
    ],
)
def test_a_bad_table_names_its_row_and_cause(read, old, new, message):
    with pytest.raises(GpucastError, match=message):
        read(CLEAN.replace(old, new))


def test_other_columns_may_state_a_unit(read):
    (row,) = read("model,gpu,batch,Image size (px),ms,Forward (s),Peak allocated (GiB)\nvgg16,T4,8,96,30,0.02,1.5\n")
    assert (row.recipe.size, row.forward_ms, row.peak_allocated_bytes) == (96, 20, 3 * 2**29)


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("batch,latency_ms,note", "8,12,5"),
        ("batch,latency_ms,status", "8,12,5"),
        ("batch,latency_ms,peak_allocated_bytes", "8,12,5"),
        ("batch,latency_ms,spread_ms", "8,12,05"),
        ("batch,latency_ms,spread_ms", "8,12,5,"),
        ("batch,latency_ms,note", "8,192,12.5"),
        ("latency_ms,batch,comment", "12,5,8"),
        ("latency_ms,batch,size", "12.5,1,024"),
    ],
)
def test_a_number_with_an_unquoted_comma_is_not_two_cells(read, columns, cells):
    with pytest.raises(GpucastError, match=r"line 3: \d+,\d+ may be one number or two cells"):
        read(f"model,gpu,{columns}\nvgg16,T4,8,8\nvgg16,T4,{cells}\n")


def test_whole_numbers_side_by_side_stay_apart(read):
    first, second = read("model,gpu,batch,size,ms,run,note\nvgg16,4090,8,224,12,5\nvgg16,4090,8, 224, 12, 5, 7\n")
    assert first == second
    assert (first.workload.batch, first.recipe.size, first.latency_ms) == (8, 224, 12)


def test_a_rate_counts_the_samples_of_all_replicas(read):
    rows = read("model,gpu,batch,gpus,strategy,img/s\nvgg16,T4,10,4,ddp,1000\nvgg16,T4,10,4,pipeline,1000\n")
    assert [row.latency_ms for row in rows] == [40, 10]


def test_a_rate_beside_the_time_exposes_seconds(read):
    with pytest.raises(GpucastError, match="but the row says 50"):
        read("model,gpu,batch,latency_ms,samples_per_s\nvgg16,T4,100,2.0,50\n")


def test_the_gpu_can_be_given_apart(read):
    assert read("model,batch,ms\nvgg16,1,5\n", gpu="t4")[0].device.name == "T4"
    assert read(LINE, "runs.jsonl", gpu="t4")[0].device.name == "T4"
    with pytest.raises(GpucastError, match="several GPUs"):
        read(CLEAN.replace("vgg16,L4", "vgg16,H100"), gpu="t4")


def test_a_spec_file_is_found_beside_the_table(read, tmp_path):
    (tmp_path / "mine.toml").write_text("fp32_tflops = 10\nfp16_tflops = 40\nmemory_gb = 8\nmemory_gbps = 300\n")
    assert read(CLEAN.replace("L4", "mine.toml"))[0].device.memory_gb == 8


def test_only_the_last_line_of_a_crawl_may_be_cut_off(read):
    failed = '{"model": "vgg16", "gpu": "L4", "status": "oom", "error": "out of memory"}\n'
    assert [row.latency_ms for row in read(LINE + "\n" + failed + LINE[:30], "runs.jsonl")] == [5.5, None]
    with pytest.raises(GpucastError, match=r"line 2: .* not valid JSON"):
        read(LINE + LINE[:30] + "\n" + LINE, "runs.jsonl")


def test_timm_output_under_its_usual_name(read):
    rows = read(TIMM, TIMM_NAME)
    assert [(row.workload.mode, row.workload.batch, row.latency_ms) for row in rows if row.status == "ok"] == [
        ("infer", 256, 100),
        ("train", 128, 250),
        ("infer", 256, 200),
    ]
    first = rows[0]
    assert (first.device.name, first.timing.torch_version, first.parameters) == ("RTX-4090", "2.10.0", 25_560_000)
    assert (first.workload.precision, first.workload.channels_last, first.workload.compile) == ("amp-fp16", True, True)
    assert read(TIMM.replace(",", ";").replace(".", ","), TIMM_NAME) == rows


def test_timm_output_under_another_name(read):
    with pytest.raises(GpucastError, match="Add precision and gpu columns"):
        read(TIMM)
    with_precision = TIMM.replace("\n", ",float32\n").replace("param_count,float32", "param_count,precision")
    first = read(with_precision, gpu="A100")[0]
    assert (first.device.name, first.workload.precision) == ("A100-SXM4-40GB", "tf32")


def test_timm_output_in_seconds_is_refused(read):
    with pytest.raises(GpucastError, match=r"line 2: 0\.1 ms is"):
        read(TIMM.replace(",100.0,", ",0.1,"), TIMM_NAME)


@pytest.mark.parametrize(
    "written",
    [
        lambda rows: json.dumps(rows),
        lambda rows: json.dumps(rows, indent=2),
        lambda rows: "\n".join(json.dumps(row, indent="\t") for row in rows),
        lambda rows: json.dumps([{key: str(value) for key, value in row.items()} for row in rows], indent=1),
    ],
    ids=["list", "indented list", "indented objects", "numbers as text"],
)
@pytest.mark.parametrize("name", ["runs.json", "runs.jsonl", "runs.txt"])
def test_json_is_read_however_it_is_laid_out(tmp_path, written, name):
    rows = [{"model": "resnet50", "gpu": "T4", "batch": batch, "latency_ms": 2.5 * batch} for batch in (8, 32)]
    (tmp_path / name).write_text(written(rows))
    assert [(row.workload.batch, row.latency_ms) for row in read_measurements(tmp_path / name)] == [(8, 20), (32, 80)]


def test_a_fault_in_indented_json_names_its_place(tmp_path):
    good = {"model": "resnet50", "gpu": "T4", "latency_ms": 5}
    for text, message in [
        (json.dumps([good, good | {"batch": -1}], indent=2), "line 1, item 2: batch"),
        (json.dumps(good, indent=2) + "\n" + json.dumps(good | {"batch": -1}, indent=2), "line 6: batch"),
        (json.dumps([good, good], indent=2)[:-9], "not valid JSON.*line 10"),
    ]:
        (tmp_path / "runs.json").write_text(text)
        with pytest.raises(GpucastError, match=message):
            read_measurements(tmp_path / "runs.json")


def test_a_row_on_several_nodes_that_names_no_network_keeps_its_meaning(tmp_path):
    (tmp_path / "runs.csv").write_text("model,gpu,gpus,batch,latency_ms\nresnet50,H100,16,8,50\n")
    [row] = read_measurements(tmp_path / "runs.csv")
    assert (row.workload.gpus_per_node, row.workload.network) == (8, "infiniband-100g")
