"""Importing a user's project as it is on disk now, apart from the modules of the program that asks about it."""

import atexit
import builtins
import contextlib
import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from gpucast.capture.blame import is_installed

_NEVER_RELOADED = frozenset({*sys.stdlib_module_names, "__main__", "gpucast", "torch"})
_lock = threading.RLock()  # sys.modules and sys.path belong to all threads
_staying = contextlib.ExitStack()
atexit.register(_staying.close)


class Project:
    """The modules around `source`, which is a Python file or a module's name.

    They are in `sys.modules`, and their folders on `sys.path`, only while the project is entered. The caller's own
    modules of the same names are set aside for that time.
    """

    def __init__(self, source: str) -> None:
        self._file = Path(source).expanduser().resolve() if source.endswith(".py") else None
        self._source = source
        self._first, self._last = _search_path(self._file) if self._file else (_module_folders(source), [])
        self._modules: dict[str, ModuleType] = {}
        self._names: set[str] = set()  # of its top-level modules
        self._callers_path: list[str] | None = None  # while it is entered
        self._texts: dict[Path, bytes] = {}

    def load(self) -> ModuleType:
        """The module that `source` names. The project must be entered."""
        if self._file is None:
            return importlib.import_module(self._source)
        # Under its own name it would be found half done by a package that imports it.
        *package, name = *_package(self._file), f"gpucast_factory_{self._file.stem.replace('.', '_')}"
        full_name = ".".join([*package, name])
        if full_name not in self._modules:
            spec = importlib.util.spec_from_file_location(
                full_name,
                self._file,
                loader=_FromSource(full_name, str(self._file), self),
                submodule_search_locations=None if package else [str(self._file.parent)],  # for relative imports
            )
            assert spec is not None and spec.loader is not None
            self._names.add(full_name.partition(".")[0])
            sys.modules[full_name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[full_name])
        return sys.modules[full_name]

    def is_edited(self) -> bool:
        return any(not path.is_file() or path.read_bytes() != text for path, text in self._texts.items())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _lock:
            _staying.close()
            with self._swapped_in():
                yield

    def stay(self) -> None:
        """Keep it entered until another project is, since `torch.compile` looks modules up by name."""
        with _lock:
            _staying.close()
            _staying.enter_context(self._swapped_in())

    @contextlib.contextmanager
    def _swapped_in(self) -> Iterator[None]:
        path, arguments, set_aside = list(sys.path), sys.argv, {}
        try:
            self._callers_path = path
            sys.argv = arguments[:1]  # our command line is not the project's
            sys.path[:] = [*self._first, *path, *self._last]
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            importlib.invalidate_caches()
            self._names |= self._shadowed()
            set_aside = self._take_modules()
            sys.modules.update(self._modules)
            yield
        finally:
            self._modules = self._take_modules()
            sys.modules.update(set_aside)
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
            added = [entry for entry in sys.path if entry not in path]
            self._first += [entry for entry in added if entry not in self._first + self._last]
            # A library that has just been imported may need what it added.
            sys.path[:] = [*path, *(entry for entry in added if is_installed(entry))]
            sys.argv, self._callers_path = arguments, None

    def _take_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}

    def _shadowed(self) -> set[str]:
        """The caller's modules that have a namesake in the project, or are the project's as it was earlier."""
        listed = {item.name.partition(".")[0] for folder in self._first + self._last for item in Path(folder).glob("*")}
        return {
            name for name in listed - _NEVER_RELOADED if name in sys.modules and self._owns(PathFinder.find_spec(name))
        }

    def _owns(self, spec: ModuleSpec | None) -> bool:
        """Whether a top-level module lies in the project's folders, or in one that its code put on the path."""
        folders = self._first + self._last + [entry for entry in sys.path if entry not in (self._callers_path or ())]
        own = {Path(folder).resolve() for folder in folders if not is_installed(folder)}
        return any(folder.resolve() in own for folder in _homes(spec))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """As a finder on `sys.meta_path`, it takes note of the project's modules and has them read from source."""
        if path is not None and name.partition(".")[0] not in self._names:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or (path is None and not self._owns(spec)):
            return None
        self._names.add(name.partition(".")[0])
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FromSource(name, spec.loader.path, self)
        return spec

    def read(self, path: Path) -> bytes:
        self._texts[path] = path.read_bytes()
        return self._texts[path]

    def import_later(self, name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """The `__import__` of the project's modules, for an import within a function such as `forward`."""
        is_shared = not level and name.partition(".")[0] in _NEVER_RELOADED
        with contextlib.nullcontext() if is_shared or self._callers_path is not None else self.entered():
            return builtins.__import__(name, scope, local, fromlist, level)


class _FromSource(SourceFileLoader):
    """Cached bytecode would miss an edit that was made within the same second."""

    def __init__(self, name: str, path: str, project: Project) -> None:
        super().__init__(name, path)
        self._project = project

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._project.read(Path(self.path)), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._project.import_later}
        super().exec_module(module)


def _package(file: Path) -> list[str]:
    """The names of the packages around `file`, the outermost first."""
    names: list[str] = []
    for folder in file.parents:
        if not (folder / "__init__.py").is_file() or not folder.name.isidentifier():
            break
        names.insert(0, folder.name)
    return names


def _search_path(file: Path) -> tuple[list[str], list[str]]:
    """The folders that come before the caller's path, and after it."""
    root = file.parents[len(_package(file))]
    first = [root, *([Path.cwd()] if Path.cwd() in root.parents else [])]
    # Within a package, a neighbour called timm.py does not hide the library.
    return list(map(str, first)), [] if root == file.parent else [str(file.parent)]


def _module_folders(source: str) -> list[str]:
    """The working folder, and the one on the caller's path that holds the module, unless it is installed."""
    top = source.partition(".")[0]
    spec = None if top in _NEVER_RELOADED else PathFinder.find_spec(top)
    return [str(Path.cwd()), *(str(home) for home in _homes(spec) if not is_installed(home))]


def _homes(spec: ModuleSpec | None) -> list[Path]:
    """The folders of the path in which a top-level module was found. A namespace package may have several."""
    places = [] if spec is None else spec.submodule_search_locations or [str(spec.origin)]
    return [Path(place).parent for place in places]
