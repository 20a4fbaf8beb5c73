import os
import py_compile
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpucast import GpucastError
from gpucast.models.build import build_graph, example_batch
from gpucast.models.load import load_model
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

FACTORIES = """
import torch
from torch import nn
from factory_neighbour import WIDTH

def bare(): return nn.Linear(WIDTH, 3)
def tokens(): return nn.Embedding(9, WIDTH)
def with_tensor(): return bare(), torch.rand(5, WIDTH)
def with_keywords(): return bare(), {"input": torch.rand(5, WIDTH)}
def with_both(): return bare(), (torch.rand(5, WIDTH),), {}
def nothing(): pass
def raises(): return 1 / 0
def exits(): raise SystemExit(3)

def with_own_example():
    module = bare()
    module.example_input_array = torch.rand(5, WIDTH)
    return module
"""


@pytest.fixture
def factories(tmp_path):
    (tmp_path / "factory_neighbour.py").write_text("WIDTH = 4")
    (tmp_path / "net.py").write_text(FACTORIES)
    return tmp_path / "net.py"


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("bare", ("5x4",)), ("with_tensor", ()), ("with_keywords", ()), ("with_both", ()), ("with_own_example", ())],
)
def test_factories(factories, name, shapes):
    recipe = Recipe(model=f"{factories}:{name}", input=shapes)
    assert example_batch(recipe) == 5
    assert build_graph(recipe, Workload(batch=7)).forward_flops(7) == 2 * 7 * 12
    _, args, kwargs = load_model(recipe, 7, "cpu")
    assert [x.shape for x in (*args, *kwargs.values())] == [(7, 4)]


def test_an_edited_factory_is_never_served_stale(factories):
    recipe = Recipe(model=f"{factories}:tokens", input=("5x2:int64",))
    assert build_graph(recipe, Workload()).parameters == 36
    factories.write_text(FACTORIES.replace("9", "8"))
    assert build_graph(recipe, Workload()).parameters == 32


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("bare", (), "--input"),
        ("bare", ("5x0",), "Cannot read the input"),
        ("bear", (), "no function 'bear'. Did you mean bare"),
        ("nothing", (), "must return a module"),
        ("raises", (), r"ZeroDivisionError.*net.py, line 12"),
        ("exits", (), "SystemExit"),
    ],
)
def test_factory_errors(factories, name, shapes, message):
    with pytest.raises(GpucastError, match=message):
        build_graph(Recipe(model=f"{factories}:{name}", input=shapes), Workload())


def net(imports, forward="pass"):
    """A factory whose one layer has WIDTH weights."""
    return f"""
import torch
{imports}

class Net(torch.nn.Linear):
    def forward(self, x):
        {forward}
        return super().forward(x)

def build():
    return Net(1, WIDTH, bias=False), torch.zeros(2, 1)
"""


def project(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def width(source):
    return build_graph(Recipe(model=f"{source}:build"), Workload(batch=2)).parameters


def projects(folder, widths, text):
    return [project(folder / f"p{n}", {"config.py": f"WIDTH = {n}", "net.py": text}) / "net.py" for n in widths]


def test_two_projects_each_get_their_own_config(tmp_path):
    first, second = projects(tmp_path, (3, 700), net("from config import WIDTH"))
    assert [width(first), width(second), width(first)] == [3, 700, 3]


def test_threads_each_get_their_own_project_also_within_forward(tmp_path):
    text = net("from config import WIDTH", "import config; assert config.WIDTH == self.out_features")
    widths = list(range(1, 17))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(width, projects(tmp_path, widths, text))) == widths


def test_an_edit_is_seen_though_size_time_and_bytecode_say_that_nothing_changed(tmp_path):
    (file,) = projects(tmp_path, [3], net("from config import WIDTH"))
    helper = file.with_name("config.py")
    py_compile.compile(helper)
    assert width(file) == 3
    before = helper.stat()
    helper.write_text("WIDTH = 4")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert width(file) == 4


SIZES = "WIDTH = 5"
LAYOUTS = {
    "relative": ("models/net.py", {"models/net.py": net("from .sizes import WIDTH"), "models/sizes.py": SIZES}),
    "from the working folder": (
        "models/net.py",
        {"models/net.py": net("from common.sizes import WIDTH"), "common/sizes.py": SIZES},
    ),
    "within a package": (
        "src/app/models/net.py",
        {
            "src/app/__init__.py": "",
            "src/app/models/__init__.py": "from .net import build",
            "src/app/models/net.py": net("from ..sizes import WIDTH; import app.sizes, numpy; numpy.zeros"),
            "src/app/models/numpy.py": "",
            "src/app/sizes.py": SIZES,
        },
    ),
    "by module name": (
        "app.net",
        {"app/__init__.py": "", "app/net.py": net("from . import sizes; WIDTH = sizes.WIDTH"), "app/sizes.py": SIZES},
    ),
    "through importlib": (
        "net.py",
        {"net.py": net("import importlib; WIDTH = importlib.import_module('sizes').WIDTH"), "sizes.py": SIZES},
    ),
    "on a path of its own": (
        "net.py",
        {"net.py": net("import sys; sys.path.append('lib'); from sizes import WIDTH"), "lib/sizes.py": SIZES},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_project_is_read_as_it_is_now_and_leaves_nothing_behind(layout, tmp_path, monkeypatch):
    source, files = LAYOUTS[layout]
    monkeypatch.chdir(project(tmp_path, files))
    width(source)  # for the imports of gpucast itself
    before = list(sys.path), dict(sys.modules), list(sys.meta_path)
    assert width(source) == 5
    next(tmp_path.rglob("sizes.py")).write_text("WIDTH = 6")
    assert width(source) == 6
    assert (sys.path, sys.modules, sys.meta_path) == before
    assert not {"app", "sizes", "common"} & set(sys.modules)


@pytest.mark.parametrize("failure", ["", "raise ValueError", "raise KeyboardInterrupt"])
def test_the_callers_own_namesake_is_set_aside_and_given_back(failure, tmp_path, monkeypatch):
    (file,) = projects(tmp_path, [3], net(f"from config import WIDTH; {failure}"))
    mine, path = types.ModuleType("config"), list(sys.path)
    monkeypatch.setitem(sys.modules, "config", mine)
    if failure:
        with pytest.raises((GpucastError, KeyboardInterrupt)):
            width(file)
    else:
        assert width(file) == 3
    assert sys.modules["config"] is mine
    assert sys.path == path


def test_a_helper_that_bears_only_one_import_is_used_again_until_it_is_edited(tmp_path):
    helper = "import torch; torch.library.define('factory_test::once', '() -> ()'); WIDTH = 3"
    file = project(tmp_path, {"helper.py": helper, "net.py": net("from helper import WIDTH")}) / "net.py"
    assert width(file) == width(file) == 3
    (tmp_path / "helper.py").write_text(helper.replace("= 3", "= 4"))
    with pytest.raises(GpucastError, match="factory_test::once"):
        width(file)


def test_a_model_that_is_really_run_keeps_its_modules_until_the_next_project(tmp_path):
    first, second = projects(tmp_path, (3, 4), net("from config import WIDTH"))
    model, _, _ = load_model(Recipe(model=f"{first}:build"), 2, "cpu")
    assert sys.modules[type(model).__module__].Net is type(model)
    assert width(second) == 4
    assert "config" not in sys.modules
