"""Replacing a library's functions for one thread, where the library offers no thread-local way."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

# By owner and name. A replacement gets the original function first, and then the call's arguments.
Patches = Mapping[tuple[Any, str], Callable[..., Any]]

# Held while anything is patched, so that each thread takes off exactly what it put on.
_lock = threading.RLock()


class _ThisThread(threading.local):
    patches: Patches = MappingProxyType({})


_here = _ThisThread()


@contextlib.contextmanager
def patched(patches: Patches) -> Iterator[None]:
    """Apply the patches in this thread alone. Another thread that wants to patch waits for its turn."""
    with _lock:
        outer = _here.patches
        originals = {(owner, name): getattr(owner, name) for owner, name in patches if (owner, name) not in outer}

        def restore() -> None:
            _here.patches = outer
            for (owner, name), original in originals.items():
                setattr(owner, name, original)

        with restoring(restore):
            _here.patches = {**outer, **patches}
            for (owner, name), original in originals.items():
                setattr(owner, name, _switch(owner, name, original))
            yield


@contextlib.contextmanager
def restoring(restore: Callable[[], None]) -> Iterator[None]:
    """Call `restore` at the end, and again if Ctrl-C cuts it short."""
    try:
        yield
    finally:
        try:
            restore()
        except KeyboardInterrupt:
            restore()
            raise


def ignored(*_: Any, **__: Any) -> None:
    """The replacement of a function that should have no effect."""


@functools.lru_cache(maxsize=1024)
def _switch(owner: Any, name: str, original: Callable) -> Callable:
    """Return a function that calls this thread's replacement, or else the original.

    It stays correct after the patch is taken off, in case a module has imported it by name meanwhile.
    """
    key = owner, name

    def switch(*args: Any, **kwargs: Any) -> Any:
        replacement = _here.patches.get(key)
        return replacement(original, *args, **kwargs) if replacement else original(*args, **kwargs)

    return functools.update_wrapper(switch, original, updated=())
