"""The peak memory that `gpucast.predict` gives for each row of a crawl, against what was measured.

python benchmarks/crawl_memory.py runs.jsonl
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import gpucast
from gpucast.dataset.load import load_measurements
from gpucast.hardware.spec import spec_text
from gpucast.models.architectures import spelt_out
from gpucast.models.names import split_name
from gpucast.schema import keywords_of

PEAKS = ("peak_allocated_bytes", "peak_device_bytes")


def predict_row(row, folder):
    """As a user would ask, with a config file for a transformer and a spec file for the device."""
    model, spec = row.recipe.model, folder / "device.toml"
    library, name = split_name(model)
    if library == "transformers":
        fields = json.loads(spelt_out(row.recipe).config)
        (folder / "config.json").write_text(json.dumps(fields | {"model_type": name}))
        model = f"hf:{folder}"
    elif row.recipe.config != "{}":
        raise gpucast.GpucastError("predict takes no config for this model.")
    spec.write_text(spec_text(row.device))
    parts = (row.recipe, row.workload)
    keywords = {each.name: getattr(part, each.name) for part in parts for each in keywords_of(type(part))}
    return gpucast.predict(model, gpu=spec, **keywords)


def compare(row, prediction):
    """The row's figures in words, and the error in % of each peak that it has."""
    if row.status == "oom":
        return f"ran out of memory, and was predicted {'' if prediction.fits else 'not '}to fit", {}
    measured = {peak: getattr(row, peak) for peak in PEAKS if getattr(row, peak)}
    errors = {peak: 100 * (getattr(prediction, peak) / size - 1) for peak, size in measured.items()}
    words = (f"{peak} {size / 2**30:.2f} GiB, error {errors[peak]:+.1f}%" for peak, size in measured.items())
    return "; ".join(words), errors


def main(path):
    all_errors = []
    with tempfile.TemporaryDirectory() as folder:
        for number, row in enumerate(load_measurements([path]), 1):
            if row.status != "oom" and not row.peak_allocated_bytes:
                continue
            try:
                words, errors = compare(row, predict_row(row, Path(folder)))
            except gpucast.GpucastError as error:
                words, errors = str(error), {}
            all_errors.append(errors)
            print(f"Row {number}, {row.recipe.model} {row.workload.mode} {row.workload.precision}: {words}", flush=True)
    for peak in PEAKS:
        if sizes := [abs(errors[peak]) for errors in all_errors if peak in errors]:
            print(
                f"{peak}: {statistics.mean(sizes):.1f}% mean error and {max(sizes):.1f}% at worst, on {len(sizes)} rows"
            )


if __name__ == "__main__":
    main(sys.argv[1])
