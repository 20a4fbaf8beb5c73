"""How quickly gpucast answers, each time as a ratio of two things measured in turn. Run it on an idle machine.

    python benchmarks/speed.py [processes] [calls] [growth] [generation] [layouts]

Times are the wall clock's, with the libraries' default threads, so leave OMP_NUM_THREADS unset. Each figure is the
median of the ratios of several pairs. Before each capture, the shapes that the process has memoised are forgotten.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import timm
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import gpucast
from gpucast.capture.trace import tracer
from gpucast.dataset.load import BUILTIN, load_measurements
from gpucast.models.architectures import find_architecture
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.training.corpus import build_corpus
from gpucast.training.scoring import answer_rows

IMAGES = torch.empty(8, 3, 224, 224, device="meta")
GPUS = ["t4", "l4", "a10", "v100", "a100", "h100", "h200", "rtx3090", "rtx4090", "rtx5090"]
LLAMA_70B = (
    '{"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, '
    '"num_hidden_layers": 80, "num_key_value_heads": 8, "max_position_embeddings": 4096}'
)


def compare(title, ours, theirs, pairs=5):
    def seconds(action):
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    ours(), theirs()
    times = [(seconds(ours), seconds(theirs)) for _ in range(pairs)]
    ratio = statistics.median(first / second for first, second in times)
    first, second = map(statistics.median, zip(*times, strict=True))
    print(f"{title}: {ratio:.2f} ({first:.3f} s / {second:.3f} s)", flush=True)


def python(*arguments, cache=None):
    def run():
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"GPUCAST_CACHE": cache or empty}
            subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)

    return run


def peak_process_bytes(*arguments):
    """Linux starts a child's peak at its parent's memory, so a small process stands between this one and the child."""
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", code, sys.executable, *arguments]))
    return peak if sys.platform == "darwin" else 1024 * peak


def processes():
    predict = ("-m", "gpucast", "predict", "resnet50", "--gpu", "h100")
    cached, import_torch = python(*predict, cache=os.environ["GPUCAST_CACHE"]), python("-c", "import torch")
    compare("predict, cached graph / import torch", cached, import_torch)
    print(f"  and {peak_process_bytes(*predict) / 1e6:.0f} MB at its peak")
    compare("predict, empty cache / import timm", python(*predict), python("-c", "import timm"))
    compare("--help / import torch", python("-m", "gpucast", "--help"), import_torch)


def meta_model(name, **options):
    with torch.device("meta"):
        return timm.create_model(name, **options).eval()


def count_flops(model, inputs=IMAGES):
    def run():
        with FlopCounterMode(display=False), torch.no_grad():
            model(inputs)

    return run


def predict_anew(model, mode="infer"):
    def run():
        tracer._known_calls.clear()
        gpucast.predict(model, args=(IMAGES,), gpu="h100", mode=mode)

    return run


def sweep(batches, **options):
    return lambda: gpucast.sweep("resnet50", gpu=GPUS, batch=range(1, batches + 1), **options)


@contextmanager
def one_core_busy():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            yield
        finally:
            spinner.kill()


def calls():
    for name in ("resnet50", "vit_base_patch16_224", "convnext_tiny", "mobilenetv3_large_100"):
        model = meta_model(name)
        compare(f"capture and predict {name} / FlopCounterMode", predict_anew(model), count_flops(model))
    counter = count_flops(meta_model("resnet50"))
    compare("1,000 points (GPU, batch) / FlopCounterMode", sweep(100), counter)
    with one_core_busy():
        compare("  the same with one core busy", sweep(100), counter)
    training = sweep(20, mode="train", gpus=[1, 2, 4, 8, 16])
    compare("1,000 training points (GPU, batch, count) / FlopCounterMode", training, counter)


def peak_bytes(action):
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def score(path):
    def run():
        corpus = build_corpus(load_measurements([str(path)]))
        answer_rows(load_checkpoint(), corpus, range(len(corpus)))

    return run


def search(count):
    def candidates():
        for width in range(64, 64 + count):
            with torch.device("meta"):
                model = torch.nn.Sequential(torch.nn.Conv2d(3, width, 3), torch.nn.ReLU())
            yield model

    return lambda: gpucast.sweep(candidates(), args=(IMAGES,), gpu="h100")


def growth():
    folder = Path(os.environ["GPUCAST_CACHE"])
    lines = [line for line in BUILTIN.read_text().splitlines(keepends=True) if "resnet" in line]
    for rows in (1000, 10_000):
        (folder / f"{rows}.jsonl").write_text("".join(itertools.islice(itertools.cycle(lines), rows)))
    usual, deep = (meta_model("vit_base_patch16_224", depth=depth) for depth in (12, 120))
    for title, large, small in (
        ("a sweep of 10,000 / 1,000 points", sweep(1000), sweep(100)),
        ("a search of 500 / 50 modules", search(500), search(50)),
        ("a dataset of 10,000 / 1,000 rows", score(folder / "10000.jsonl"), score(folder / "1000.jsonl")),
        ("ViT-B with 120 / 12 layers, training", predict_anew(deep, "train"), predict_anew(usual, "train")),
    ):
        compare(title, large, small, pairs=3)
        print(f"  and {peak_bytes(large) / peak_bytes(small):.1f} in Python's and NumPy's peak memory")
    (folder / "config.json").write_text(LLAMA_70B)
    whole_process("Training a 70-billion-parameter Llama", f"predict hf:{folder}/config.json --gpu h100 --mode train")


def whole_process(title, command):
    start = time.perf_counter()
    peak_gib = peak_process_bytes("-m", "gpucast", *command.split()) / 2**30
    print(f"{title}, whole process: {time.perf_counter() - start:.0f} s, {peak_gib:.2f} GiB")


def generation():
    name = "llama-3.1-8b"
    whole_process("Generation, empty cache", command := f"generation {name} --gpu h100")
    cached = python("-m", "gpucast", *command.split(), cache=os.environ["GPUCAST_CACHE"])
    compare("generation, cached graphs / import torch", cached, python("-c", "import torch"))
    for title, flags in (
        ("a rate", "--request-rate 10"),
        ("the fewest replicas", "--request-rate 100 --replicas min --max-first-token-ms 300 --percentile 99"),
    ):
        asked = python("-m", "gpucast", *command.split(), *flags.split(), cache=os.environ["GPUCAST_CACHE"])
        compare(f"generation, {title} / import torch", asked, python("-c", "import torch"))
    architecture = find_architecture(name)
    config = transformers.AutoConfig.for_model(architecture.model_type, **architecture.fields)
    with torch.device("meta"):
        model, tokens = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.zeros(1, 1024, dtype=int)
    compare(
        "1,000 points of generation (GPU, count, format, batch) / FlopCounterMode",
        lambda: gpucast.predict_generation(name, gpu=GPUS, gpus=[1, 2], weights=[None, "int4"], batch=range(1, 26)),
        count_flops(model, tokens),
    )


def layouts():
    """No other part captures this model, so its graphs are not in the cache."""
    command = "layouts llama-3.1-70b --gpu h100 --gpus 256 --global-batch 1024 --seq-len 4096"
    whole_process("The layouts of a 70-billion-parameter Llama on 256 GPUs", command)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GPUCAST_CACHE"] = cache
        for part in (processes, calls, growth, generation, layouts):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
