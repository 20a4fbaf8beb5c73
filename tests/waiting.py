"""Waiting in tests, none of which may depend on how busy the machine is."""

import time

# This only ends a test that hangs. No test passes or fails by coming near it.
HANG_S = 3600


def wait_until(condition):
    deadline = time.monotonic() + HANG_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_text(path, text=""):
    """Return the file's content once it has any, and `text` is in it."""
    wait_until(lambda: path.exists() and (content := path.read_text()) and text in content)
    return path.read_text()
