"""What makes two sweeps the same, and all that looks inside the user's code to tell. docs/cache.md states the rules."""

import functools
import hashlib
import inspect
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.syntax import Sources, find_definitions, global_names

_MAX_DEPTH = 12
_PLAIN = (int, float, str, tuple, list, dict, types.FunctionType)


@dataclass(frozen=True)
class Identity:
    """The digests of all that decides a fleet's results, apart from the rows."""

    parts: Mapping[str, str]
    sources: Mapping[Path, bytes]

    @property
    def code(self) -> str:
        return key_of(self.parts["prepare"], self.parts["train"])

    def parts_for(self, snapshot: str) -> dict[str, str]:
        return {"rows": snapshot, **self.parts}

    def sweep_key(self, snapshot: str) -> str:
        return key_of(self.parts_for(snapshot))

    def prepared_key(self, subset: str, snapshot: str) -> str:
        # `prepare` can read data.subset, so two subsets with the same rows may not share its value.
        return key_of(subset, snapshot, self.parts["prepare"])


def identify(fleet: Fleet, space: Mapping[str, Any], root: Path, import_paths: Sequence[Path]) -> Identity:
    """`space` is the description of the fleet's search space."""
    describer = _Describer(root, import_paths)
    code = {name: describer.entry_point(getattr(fleet, name)) for name in ("prepare", "train")}
    described = {
        # A version means something only within its fleet.
        **(code if fleet.version is None else dict.fromkeys(code, (fleet.name, str(fleet.version)))),
        "space": space,
        **{name: describer.value(getattr(fleet, name)) for name in ("metric", "mode", "search", "scheduler", "stop")},
        "seed": fleet.seed,
        "workers_per_trial": fleet.resources.workers_per_trial,
    }
    return Identity({name: key_of(part) for name, part in described.items()}, describer.sources.texts)


def is_installed(file: Path) -> bool:
    """Tell a library's file from a project's."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts) or file.is_relative_to(
        Path(sysconfig.get_path("stdlib")).resolve()
    )


def library_of(thing: object) -> str | None:
    """Name the installed package that a function or a class comes from."""
    package = (getattr(thing, "__module__", None) or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package if package in sys.stdlib_module_names or is_installed(Path(file)) else None


def compiled(code: types.FunctionType | types.CodeType) -> tuple[Any, ...]:
    """Give what tells code apart without its source. File names and line numbers are left out, so it may move."""
    if isinstance(code, types.CodeType):
        return code.co_code, code.co_consts, code.co_names
    named = {name: each for name, each in _globals(code, code.__code__.co_names).items() if isinstance(each, _PLAIN)}
    return code.__code__, code.__defaults__, code.__kwdefaults__, list(_cells(code).values()), named


def steady_repr(value: object) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


class _Describer:
    """Turns code and values into JSON that is the same in every process and in a moved folder."""

    def __init__(self, root: Path, import_paths: Sequence[Path]) -> None:
        self._root = root
        self._open: list[int] = []
        self.sources = Sources(import_paths)

    def entry_point(self, function: Any) -> Any:
        """`train` and `prepare` are read even when a library provides them."""
        return self._code(function, read_installed=True) if _is_code(function) else self.value(function)

    def value(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float):
            return repr(value)
        if isinstance(value, str | Path):
            return str(value).replace(str(self._root), ".") if self._root.parent != self._root else str(value)
        if id(value) in self._open or len(self._open) > _MAX_DEPTH:
            return "..."
        self._open.append(id(value))
        try:
            return self._compound(value)
        finally:
            self._open.pop()

    def _compound(self, value: Any) -> Any:
        match value:
            case list() | tuple():
                return [self.value(item) for item in value]
            case set() | frozenset():
                return sorted(key_of(self.value(item)) for item in value)
            case Mapping():
                return sorted(key_of(self.value(key), self.value(item)) for key, item in value.items())
            case functools.partial():
                return self.value((value.func, value.args, value.keywords))
            case types.MethodType():
                return self.value((value.__func__, value.__self__))
            case types.ModuleType():
                return value.__name__
            case types.CodeType():
                steps, constants, names = compiled(value)
                return [steps.hex(), names, self.value(constants)]
        if _is_code(value):
            return self._code(value, read_installed=False)
        if hasattr(value, "__array__") and not (array := value.__array__()).dtype.hasobject:
            return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
        state = getattr(value, "__dict__", None)
        return [self.value(type(value)), self.value(state) if state else steady_repr(value)]

    def _code(self, code: Any, *, read_installed: bool) -> Any:
        file = _file_of(code)
        enclosed = _enclosed(code)
        if file and is_installed(file) and not read_installed:
            return [code.__module__, code.__qualname__, self.value(enclosed)]
        if file:
            name, line = (
                (code.__name__, None)
                if inspect.isclass(code)
                else (code.__code__.co_name, code.__code__.co_firstlineno)
            )
            if definitions := find_definitions(self.sources.tree(file), name, line):
                reached = [self.sources.reach(file, each, enclosed=list(enclosed)) for each in definitions]
                return [reached, self.value(enclosed)]
        return [code.__qualname__, self._without_source(code), self.value(enclosed)]

    def _without_source(self, code: Any) -> Any:
        """In a notebook there is no file, so the bytecode and the values that it names stand for the syntax."""
        if inspect.isclass(code):
            own = {name: member for name, member in vars(code).items() if _is_code(member) or name[:1] != "_"}
            return self.value(own) if code.__module__ == "__main__" else code.__module__
        return self.value((code.__code__, _globals(code, global_names(code.__code__))))


def _is_code(value: object) -> bool:
    return inspect.isfunction(value) or inspect.isclass(value)


def _file_of(code: Any) -> Path | None:
    if inspect.isclass(code):
        name = getattr(sys.modules.get(code.__module__), "__file__", None)
    else:
        name = code.__code__.co_filename
    return Path(name).resolve() if name and name.endswith(".py") and Path(name).is_file() else None


def _enclosed(code: Any) -> dict[str, Any]:
    """Give the values that a function, or the methods of a class, took from the call that made them."""
    if inspect.isclass(code):
        methods = filter(inspect.isfunction, vars(code).values()) if "<locals>" in code.__qualname__ else ()
        return {name: value for method in methods for name, value in _enclosed(method).items() if name != "__class__"}
    defaults = {"<defaults>": (code.__defaults__, code.__kwdefaults__)} if "<locals>" in code.__qualname__ else {}
    return _cells(code) | defaults


def _cells(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _globals(function: types.FunctionType, names: Iterable[str]) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in names if name in function.__globals__}
