"""A deep copy of a model or of its inputs, with a stand-in for each tensor.

Unlike `copy.deepcopy`, it follows closures and the globals that the user's functions name, so that a hook writes to
copies too. It runs none of the objects' own code, and shares what it cannot copy, such as a lock or a file.
"""

import contextlib
import copy
import dataclasses
import dis
import enum
import functools
import inspect
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gpucast.capture.blame import is_users
from gpucast.capture.ops import torch_private

PLAIN = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
BOOKKEEPING = frozenset(vars(nn.Module()))  # the attributes that every module has

_MAX_COPIED_ARRAY_BYTES = 2**26  # a larger array is shared, and read-only
_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set)
_COPIED_STANDARD_MODULES = {"argparse", "builtins", "collections", "functools", "types"}
_SHARED_MODULES = ("sympy", "torch.distributed", "torch.export", "torch.fx", "torch.jit", "torch.utils.data")
_LRU_CACHE = type(functools.lru_cache(len))


class StructuralCopy:
    """Call it with a value to get the copy. What two values share, their copies share."""

    def __init__(self, stand_in: Callable[[Tensor], Any], code: bool = True) -> None:
        """Without `code`, modules and functions are shared."""
        self._stand_in, self._code = stand_in, code
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # kept, so that no id is used twice
        self._unfilled: deque[tuple[Any, Any]] = deque()  # a queue, as recursion would fail on a long chain of objects
        self._namespaces: dict[int, dict[str, Any]] = {}
        self.compiled = False  # whether anything was wrapped in torch.compile, which the copy is not

    def __call__(self, value: Any) -> Any:
        result = self._visit(value)
        while self._unfilled:
            self._fill(*self._unfilled.popleft())
        return result

    def replace(self, original: Any, replacement: Any) -> None:
        """Use `replacement` wherever `original` turns up."""
        self._copies[id(original)] = replacement
        self._originals.append(original)

    def forget(self, key: int) -> None:
        """Stop keeping alive the copy of the object with this id."""
        self._copies.pop(key, None)

    def clear(self) -> None:
        """Let go of every copy."""
        self._copies, self._originals, self._namespaces = {}, [], {}

    def _visit(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return value
        key = id(value)
        if key not in self._copies:
            self._copies[key] = self._start(value, kind)
            self._originals.append(value)
        return self._copies[key]

    def _start(self, value: Any, kind: Any) -> Any:
        """The whole copy of what cannot be changed, and an empty one of what can, to be filled later."""
        if issubclass(kind, Tensor):
            return self._stand_in(value)
        if issubclass(kind, nn.Module):
            return self._module(value, kind) if self._code else value
        if kind is dict and not all_plain(value.values()):  # as a module's weights and layers are kept
            return self._empty(value, kind)
        if issubclass(kind, tuple):
            return self._tuple(value, kind)
        if kind in (dict, list, set) and all_plain(value):
            return value.copy()
        if kind is np.ndarray:
            return value.copy("K") if value.nbytes <= _MAX_COPIED_ARRAY_BYTES else np.broadcast_to(value, value.shape)
        if kind in (random.Random, np.random.RandomState, np.random.Generator, torch.Generator):
            return copy.deepcopy(value)
        if kind is weakref.ref:
            return value if (target := value()) is None else weakref.ref(self._visit(target))
        if kind in weakref.ProxyTypes:
            return self._proxy(value)
        if kind in (FunctionType, MethodType, BuiltinMethodType, functools.partial, _LRU_CACHE):
            return self._callable(value, kind) if self._code else value
        return self._empty(value, kind)

    def _module(self, module: nn.Module, kind: type) -> nn.Module:
        is_script = issubclass(kind, torch.jit.ScriptModule)
        twin = torch_private.copy_script_module(module, self) if is_script else self._empty(module, kind)
        self._copies[id(twin)] = twin  # a copy is never copied again
        return twin

    def _empty(self, value: Any, kind: type) -> Any:
        base = _base_of(kind)
        if base is None:
            return value
        try:
            twin = base.__new__(kind)
        except TypeError:  # its state is in C
            return value
        self._unfilled.append((value, twin))
        return twin

    def _tuple(self, value: Any, kind: Any) -> tuple:
        if all_plain(value):
            return value
        on_host = value.batch_sizes if kind is PackedSequence else None
        items = [item if item is on_host else self._visit(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)

    def _proxy(self, value: Any) -> Any:
        try:
            return weakref.proxy(self._visit(value.__repr__.__self__))
        except ReferenceError:
            return value

    def _callable(self, value: Any, kind: type) -> Any:
        if kind is FunctionType:
            return self._function(value)
        if kind is functools.partial:
            keywords = {name: self._visit(item) for name, item in value.keywords.items()}
            twin = functools.partial(self._visit(value.func), *map(self._visit, value.args), **keywords)
            vars(twin).update(vars(value))
            return twin
        if kind is _LRU_CACHE:  # the user's own would keep the trace's tensors
            return functools.lru_cache(**value.cache_parameters())(self._visit(value.__wrapped__))
        owner = self._visit(value.__self__)
        if kind is MethodType:
            return MethodType(self._visit(value.__func__), owner)
        return value if owner is value.__self__ else getattr(owner, value.__name__)

    def _function(self, function: FunctionType) -> Any:
        if (plain := torch_private.uncompiled(function)) is not None:
            self.compiled |= torch_private.compiles(function)
            return self._visit(plain)
        code, namespace = function.__code__, function.__globals__
        if _written_by_user(code.co_filename):
            if id(namespace) not in self._namespaces:
                self._namespaces[id(namespace)] = dict(namespace)
            namespace = self._namespaces[id(namespace)]
        elif not function.__closure__:
            return function
        cells = tuple(self._cell(cell) for cell in function.__closure__ or ())
        twin = FunctionType(code, namespace, function.__name__, None, cells)
        self._unfilled.append((function, twin))
        return twin

    def _cell(self, cell: CellType) -> CellType:
        if id(cell) not in self._copies:
            self.replace(cell, CellType())
            self._unfilled.append((cell, self._copies[id(cell)]))
        return self._copies[id(cell)]

    def _fill(self, value: Any, twin: Any) -> None:
        kind: Any = type(value)
        visit = self._visit
        if kind is CellType:
            if value != CellType():
                twin.cell_contents = visit(value.cell_contents)
            return
        if kind is FunctionType:
            self._fill_function(value, twin)
            return
        base = _base_of(kind)
        if base in _CONTAINERS:
            self._fill_container(base, value, twin)
        if kind.__dictoffset__:
            self._fill_attributes(vars(value).copy(), vars(twin))
        for slot in _slots(kind):
            with contextlib.suppress(AttributeError):  # the slot is empty
                slot.__set__(twin, visit(slot.__get__(value)))
        if self._code and issubclass(kind, nn.Module):
            # What the user's class holds or names is shadowed by attributes of the copy.
            for name, member in _users_members(kind):
                if name not in vars(twin):
                    member = visit(member)
                    vars(twin)[name] = (
                        MethodType(member, twin) if type(member) in (FunctionType, _LRU_CACHE) else member
                    )

    def _fill_attributes(self, originals: dict[str, Any], attributes: dict[str, Any]) -> None:
        attributes.update(originals)
        for name, item in originals.items():
            if type(item) not in PLAIN:
                # Most of what a module holds is empty tables of hooks, and they are worth a short cut.
                attributes[name] = type(item)() if name in BOOKKEEPING and not item else self._visit(item)

    def _fill_container(self, base: Any, value: Any, twin: Any) -> None:
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(twin, key if type(key) is str else self._key(key), self._visit(item))
        elif base is set:
            set.update(twin, map(self._key, list(value)))
        elif base is deque:
            deque.__init__(twin, map(self._visit, list(value)), value.maxlen)
        else:
            list.extend(twin, map(self._visit, list.copy(value)))

    def _key(self, key: Any) -> Any:
        """A key that is hashed by its contents stays, as its copy may be empty yet."""
        return self._visit(key) if isinstance(key, (Tensor, nn.Module)) else key

    def _fill_function(self, function: FunctionType, twin: FunctionType) -> None:
        twin.__defaults__, twin.__kwdefaults__ = map(self._visit, (function.__defaults__, function.__kwdefaults__))
        twin.__qualname__, twin.__annotations__ = function.__qualname__, function.__annotations__
        vars(twin).update({name: self._visit(item) for name, item in vars(function).items()})
        if twin.__globals__ is not function.__globals__:
            for name in _globals_named(function.__code__) & function.__globals__.keys():
                twin.__globals__[name] = self._visit(function.__globals__[name])


def all_plain(items: Iterable) -> bool:
    return PLAIN.issuperset(map(type, items))


@functools.lru_cache(maxsize=1024)
def _base_of(kind: type) -> Any:
    """The built-in type that holds the contents of an instance, or None if instances are to be shared."""
    if issubclass(kind, (type, enum.Enum, ModuleType)) or kind is object:
        return None
    if not issubclass(kind, nn.Module):
        # A copy's finaliser would release the original's resources, and a trainer leads to the whole data set.
        if hasattr(kind, "__del__") or kind.__name__ == "Trainer":
            return None
        if any(each.__module__.startswith(_SHARED_MODULES + torch_private.MODULES) for each in kind.__mro__):
            return None
        library = kind.__module__.partition(".")[0]
        # A class that is made at run time, as PyTorch Geometric's Batch is, names its metaclass's module as its own.
        is_standard = library in sys.stdlib_module_names and hasattr(sys.modules.get(kind.__module__), kind.__name__)
        if is_standard and library not in _COPIED_STANDARD_MODULES:
            return None
    return next((base for base in (*_CONTAINERS, SimpleNamespace) if issubclass(kind, base)), object)


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[Any]:
    owners = [each for each in kind.__mro__ if "__slots__" in vars(each) or each is defaultdict]
    return [member for each in owners for member in vars(each).values() if type(member) is MemberDescriptorType]


def _users_members(kind: type) -> Iterator[tuple[str, Any]]:
    """The methods and the changeable attributes of a class, as far as the user wrote it."""
    for name in _users_names(kind):
        member = next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)
        if type(member) in (FunctionType, _LRU_CACHE) or isinstance(member, (Tensor, nn.Module, *_CONTAINERS)):
            yield name, member


@functools.lru_cache(maxsize=1024)
def _users_names(kind: type) -> list[str]:
    def is_users_class(each: type) -> bool:
        methods = (inspect.unwrap(member) for member in vars(each).values() if type(member) is FunctionType)
        return any(type(method) is FunctionType and _written_by_user(method.__code__.co_filename) for method in methods)

    return [name for each in filter(is_users_class, kind.__mro__) for name in vars(each) if not name.startswith("__")]


@functools.lru_cache(maxsize=1024)
def _written_by_user(filename: str) -> bool:
    return is_users(Path(filename))


@functools.lru_cache(maxsize=1024)
def _globals_named(code: CodeType) -> frozenset[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return frozenset(names.union(*(_globals_named(inner) for inner in code.co_consts if type(inner) is CodeType)))


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value`, with `change` applied once to each tensor in it. Modules and functions are shared."""
    return StructuralCopy(change, code=False)(value)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors of a batch or a result, in order. Those deep in other objects, such as a cache, are left out."""
    found: list[Tensor] = []
    seen: set[int] = set()
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) not in PLAIN and id(item) not in seen:
            seen.add(id(item))
            waiting += reversed(list(_children(item)))
    return found


def _children(value: Any) -> Iterable:
    if isinstance(value, (tuple, list, deque)):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, (nn.Module, type)):
        return ()
    attributes = list(getattr(value, "__dict__", {}).values())
    if dataclasses.is_dataclass(value):  # by its own dictionary if it has one, as reading a field may run code
        return attributes or [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace) or (not callable(value) and any(isinstance(x, Tensor) for x in attributes)):
        return attributes
    return value.stores if hasattr(type(value), "stores") else ()  # a graph of PyTorch Geometric
