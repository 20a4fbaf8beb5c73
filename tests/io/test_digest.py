import shutil

import pytest

from gpucast.io import digest
from gpucast.io.digest import NO_EFFECT_ON_ANSWERS, NO_EFFECT_ON_NETWORKS, code_digest
from gpucast.models.build import environment_key
from gpucast.training.corpus import EncodedCache


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of gpucast's code, which the hashes then read."""
    copy = shutil.copytree(digest.PACKAGE, tmp_path / "gpucast", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(digest, "PACKAGE", copy)
    yield copy
    environment_key.cache_clear()


def append(path, text="\nCHANGED = 1\n"):
    path.write_text(path.read_text() + text)
    environment_key.cache_clear()


@pytest.mark.parametrize("folder", ["capture/ops", "capture/trace", "models"])
def test_an_edit_in_a_subfolder_changes_the_keys_of_graphs_and_of_the_corpus(package, folder):
    before = environment_key(), EncodedCache().folder
    append(max((package / folder).glob("*.py")))
    assert environment_key() != before[0]
    assert EncodedCache().folder != before[1]


def test_an_edit_elsewhere_leaves_the_graphs(package):
    before = environment_key()
    append(package / "report" / "sweep.py")
    assert environment_key() == before


def test_comments_can_be_ignored_and_code_cannot(package):
    before = code_digest("capture", ignore_comments=True)
    append(package / "capture" / "trace" / "training.py", '\n# A comment.\n"""A docstring."""\n')
    assert code_digest("capture", ignore_comments=True) == before
    append(package / "capture" / "trace" / "training.py")
    assert code_digest("capture", ignore_comments=True) != before


def test_a_file_that_has_moved_is_an_error():
    with pytest.raises(FileNotFoundError):
        code_digest("graph/costs.py")


@pytest.mark.parametrize(
    ("file", "changes_networks"),
    [("graph/times.py", True), ("hardware/devices.csv", True), ("forecast/predict.py", False), ("added.py", True)],
)
def test_the_leaderboard_sees_any_edit_that_could_change_a_score(package, file, changes_networks):
    def keys():
        return [code_digest(".", without=unused) for unused in (NO_EFFECT_ON_ANSWERS, NO_EFFECT_ON_NETWORKS)]

    before = keys()
    (package / file).touch()
    append(package / file)
    assert [new != old for new, old in zip(keys(), before, strict=True)] == [True, changes_networks]
