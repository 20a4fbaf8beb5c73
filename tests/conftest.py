import os
import shutil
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


@pytest.fixture(scope="module")
def new_tab():
    """Open a tab of a real browser, as a new user. Its `outside` lists what it tried to load from other machines."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])

        def open_tab(address, width=1280):
            tab = browser.new_context(viewport={"width": width, "height": 900}).new_page()
            tab.outside = []

            def route(asked):
                if asked.request.url.startswith(("file:", "http://127.0.0.1:")):
                    return asked.continue_()
                tab.outside.append(asked.request.url)
                return asked.abort()

            tab.set_default_timeout(180_000)
            tab.route("**/*", route)
            tab.goto(address)
            return tab

        yield open_tab
        browser.close()
