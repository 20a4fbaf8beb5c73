"""The methods on the leaderboard, the splits that each can enter, and a user's own."""

import contextlib
import inspect
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from gpucast.capture.blame import describe_error
from gpucast.dataset.splits import ALL_SPLITS, GENERATION_SPLITS, LLM_SPLITS, SPLITS
from gpucast.errors import GpucastError, check_choice, suggest

if TYPE_CHECKING:
    import pandas as pd

    from gpucast.leaderboard.features import Fit, Predict

ONE_GPU = ("model", "family", "gpu", "gpu-probed", "source", "neusight")
STEPS_AND_KERNELS = (*ONE_GPU, "kernel")
SEVERAL_GPUS = ("cluster", "scale")
OURS = "gnn"


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    about: str
    kind: Literal["network", "table", "scaling", "published", "language", "own", "limit"]
    splits: tuple[str, ...]
    code: str = ""  # `module:function` of a table, language or own method; a published method's column
    costly: bool = False  # it runs on fold 1 alone
    has_gaps: bool = False  # it answers only some cases, on which every other method is scored too

    def enters(self, split: str, run_name: str) -> bool:
        return split in self.splits and (run_name == "fold1" or not self.costly)


def _table(name: str, code: str, about: str, splits: tuple[str, ...] = ONE_GPU) -> Method:
    return Method(name=name, about=about, kind="table", splits=splits, code=f"gpucast.leaderboard.{code}")


def _scaling(name: str, about: str) -> Method:
    return Method(name=name, about=about, kind="scaling", splits=SEVERAL_GPUS)


def _language(name: str, code: str, about: str, splits: tuple[str, ...]) -> Method:
    return Method(name=name, about=about, kind="language", splits=splits, code=f"gpucast.leaderboard.{code}")


def _published(column: str, about: str) -> Method:
    name = f"{column}-published"
    return Method(name=name, about=about, kind="published", splits=("neusight",), code=column, has_gaps=True)


# A name stands more than once where one method has a form for each kind of split.
METHODS = (
    Method(name=OURS, about="gpucast's network, trained by the evaluation recipe.", kind="network", splits=ALL_SPLITS),
    Method(
        name="gnn-no-edges",
        about="The same network without message passing. It runs on the model split and on fold 1 of family.",
        kind="network",
        splits=("model", "family"),
        costly=True,
    ),
    Method(
        name="dippm",
        about="DIPPM-style GraphSAGE with a pooled read-out. It runs on the model split and on fold 1 of family.",
        kind="table",
        splits=("model", "family"),
        code="gpucast.leaderboard.dippm:dippm",
        costly=True,
    ),
    _table(
        "trees",
        "trees:trees",
        "Boosted trees on a graph's sums, spec ratios and timing, over a roofline.",
        STEPS_AND_KERNELS,
    ),
    Method(
        name="habitat",
        about="Habitat-style scaling. It needs the same step measured on another GPU, so it runs on unseen GPUs alone.",
        kind="table",
        splits=("gpu", "gpu-probed"),
        code="gpucast.leaderboard.habitat:habitat",
        has_gaps=True,
    ),
    _table("convmeter", "linear:convmeter", "ConvMeter-style: linear in the layers' FLOPs, inputs and outputs."),
    _scaling("convmeter", "On several GPUs, the network's one-GPU time plus its linear update term."),
    _table("roofline-scaled", "linear:scaled_roofline", "The roofline times one factor per device and set-up."),
    _table(
        "roofline",
        "linear:roofline",
        "Every kernel at its compute or memory roof. Nothing is fitted.",
        STEPS_AND_KERNELS,
    ),
    _table("flops", "linear:flops_fit", "A straight line in FLOPs per device and set-up."),
    _scaling("ring-overlap", "The network's one-GPU time, and a ring all-reduce that the backward pass hides."),
    _scaling("ring", "The network's one-GPU time plus a ring all-reduce at the link's nominal speed."),
    _scaling("linear-scaling", "The network's one-GPU throughput times the GPU count."),
    _language("trees", "training_baselines:trees", "In LLM training, they also see the layout and links.", LLM_SPLITS),
    _language(
        "flops",
        "training_baselines:counted_flops",
        "In LLM training, the graph's FLOPs at the utilisation that the GPU had in the training rows.",
        LLM_SPLITS,
    ),
    _language(
        "utilisation-fitted",
        "training_baselines:fitted_utilisation",
        "6 FLOPs for each parameter and token, at the utilisation that the GPU had in the training rows.",
        LLM_SPLITS,
    ),
    _language(
        "utilisation-40",
        "training_baselines:usual_utilisation",
        "The rule of thumb: 6 FLOPs for each parameter and token, at 40% of the GPUs' peak.",
        LLM_SPLITS,
    ),
    _language(
        "trees", "generation_baselines:fit_trees", "In generation, they see the config and requests.", GENERATION_SPLITS
    ),
    _language(
        "roofline-scaled",
        "generation_baselines:fit_fitted_roofline",
        "In generation, its efficiencies and fixed costs are fitted, and at a rate it is a queueing formula.",
        GENERATION_SPLITS,
    ),
    _language(
        "roofline",
        "generation_baselines:fit_roofline",
        "In generation, a token reads the weights and the cache at the nominal bandwidth.",
        GENERATION_SPLITS,
    ),
    Method(
        name="power-limit",
        about="For energy alone: the board's power limit times the network's time.",
        kind="limit",
        splits=(*ONE_GPU, *GENERATION_SPLITS),
    ),
    _published("neusight", "NeuSight's predictions for its own cases, as its authors published them."),
    _published("habitat", "Habitat's predictions for those cases, as NeuSight's authors published them."),
    _published("li-et-al", "The predictions of Li et al.'s method, as NeuSight's authors published them."),
    _published("roofline", "The roofline predictions that NeuSight's authors published."),
)
NAMES = tuple(dict.fromkeys(method.name for method in METHODS))


def find_methods(names: Sequence[str]) -> list[Method]:
    """The methods with these names, or all. A name with a colon is `file.py:factory` or `package.module:factory`."""
    own = {}
    for code in dict.fromkeys(name for name in names if ":" in name):
        name = Path(code).name
        if name in own:
            raise GpucastError(f"Two methods would be named {name}. Rename one of the files or functions.")
        own[name] = Method(name=name, about="Your own method.", kind="own", splits=SPLITS + LLM_SPLITS, code=code)
        own_fit(code)  # so that a slip shows before the data is loaded
    wanted = [name.lower() for name in names if ":" not in name] if names else list(NAMES)
    for name in wanted:
        check_choice("method", name, [*NAMES, "file.py:factory"])
    return [*(method for method in METHODS if method.name in wanted), *own.values()]


def table_fit(method: Method) -> "Fit":
    """Return a method's factory as a function of tables, whether it takes those or datasets."""
    return own_fit(method.code) if method.kind == "own" else _on_tables(pkgutil.resolve_name(method.code))


def _on_tables(factory: Callable[..., Any]) -> "Fit":
    """A factory asks for datasets by the annotation of its first argument."""
    first = next(iter(inspect.signature(factory).parameters.values()), None)
    if not first or "LatencyDataset" not in str(first.annotation):
        return factory
    from gpucast.leaderboard.graphs import LatencyDataset

    def fit(train: "pd.DataFrame", validation: "pd.DataFrame") -> "Predict":
        predict = factory(LatencyDataset.of_table(train), LatencyDataset.of_table(validation))
        return (lambda test: predict(LatencyDataset.of_table(test))) if callable(predict) else predict

    return fit


def own_fit(code: str) -> "Fit":
    """The user's factory, with whatever it or its predictor raises turned into one message."""
    source, _, name = code.rpartition(":")
    path = Path(source).expanduser()
    if path.suffix == ".py" and not path.is_file():
        raise GpucastError(f"There is no file {source}.")
    folder = path.resolve().parent if path.suffix == ".py" else Path.cwd()
    with _users_code(f"Importing {source}", folder):
        found = runpy.run_path(str(path)) if path.suffix == ".py" else vars(pkgutil.resolve_name(source))
    if not callable(found.get(name)):
        raise GpucastError(f"{source} has no function {name!r}.{suggest(name, found)}")

    def fit(train: "pd.DataFrame", validation: "pd.DataFrame") -> "Predict":
        with _users_code(code, folder):
            predict = _on_tables(found[name])(train, validation)
        if not callable(predict):
            raise GpucastError(f"{code} must return a function of the test rows, not {type(predict).__name__}.")
        return _users_code(f"The predictor of {code}", folder)(predict)

    return fit


@contextlib.contextmanager
def _users_code(what: str, folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        # What it prints must not end up in our JSON.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise GpucastError(f"{what} raised {describe_error(error)}") from error
    finally:
        sys.path.remove(str(folder))
