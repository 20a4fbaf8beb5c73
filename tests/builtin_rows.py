"""A few models' worth of the built-in measurements, quick to capture and to train on."""

import json

from gpucast.dataset.load import BUILTIN

MODELS = ("resnet10t", "resnet18", "lcnet_100", "repvgg_a0", "fasternet_t0", "ese_vovnet19b_dw")
QUICK = ("members=1", "refit=false", "batch_rows=16", "width=16", "head_width=16", "workers=1", "wandb=disabled")


def write_builtin_rows(path, models=MODELS, change=lambda row: row):
    rows = [json.loads(line) for line in BUILTIN.read_text().splitlines()]
    kept = [row for row in rows if row["model"].split(":")[-1] in models and not row["channels_last"]]
    path.write_text("".join(json.dumps(change(row)) + "\n" for row in kept))
    return path
