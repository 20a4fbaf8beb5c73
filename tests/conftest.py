import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("gpucast", derandomize=True, deadline=None, database=None)
settings.load_profile("gpucast")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or fills the user's own cache, or reaches a service."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUCAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("WANDB_MODE", "offline")
        yield


@pytest.fixture(scope="session")
def mirror():
    """The folder of public measurement files, for the tests that need the real ones."""
    folder = os.environ.get("GPUCAST_MIRROR")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GPUCAST_MIRROR does not name a folder")
    return Path(folder)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process, and return its exit code, standard output and standard error."""
    from gpucast.cli.main import main

    def run(*arguments):
        code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
        return code, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def wait_for_samplers(monkeypatch):
    """A recorder gives up on a sampler that is slow to stop, and warns. On a busy machine any sampler can be."""
    monkeypatch.setattr("gpucast.recorder.sampler._STOP_TIMEOUT_S", None)
