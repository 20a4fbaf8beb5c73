"""The predictions that NeuSight's authors published for their whole-model labels."""

from gpucast.dataset.fetch import fetch
from gpucast.dataset.sources.neusight import ROOT, SOURCE

# The last three are those authors' own implementations of other people's methods.
_COLUMNS = {"neusight": "neusight", "habitat": "habitat", "li-et-al": "micro", "roofline": "roofline"}


def load_published() -> dict[str, dict[str, float]]:
    """Return each method's predictions in milliseconds, keyed by the measurement's `table`."""
    (summary,) = (file for file in fetch(SOURCE.repositories) if file.name == f"{ROOT}summary/summary.csv")
    predictions: dict[str, dict[str, float]] = {method: {} for method in _COLUMNS}
    for row in summary.csv_rows():
        case = "-".join(filter(None, (row[key] for key in ("model_name", "mode", "seqlen", "batch", "option"))))
        for method, prefix in _COLUMNS.items():
            if cell := row[f"{prefix}_all_e2e_latency"]:
                predictions[method][f"label/{row['device']}/{case}"] = float(cell)
    return predictions
