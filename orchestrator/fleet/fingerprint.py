"""Turns code and values into JSON that is the same in every process and in a moved folder.

Stores hold digests of this JSON. So it may gain a part only for code whose changes it would otherwise miss.
"""

import copyreg
import enum
import functools
import hashlib
import inspect
import logging
import re
import sys
import types
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweepfleet.base.overrides import attributes_set
from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.fleet.opened_files import FileNames
from sweepfleet.orchestrator.fleet.origins import cells_of, file_of, globals_of, is_code, is_installed, is_own
from sweepfleet.orchestrator.fleet.side_effects import SideEffects, held_by
from sweepfleet.orchestrator.fleet.syntax import Sources, find_definitions, global_names, operands

_SHALLOW = 12
_LABELLED_CALLS = 4
_PLAIN = (int, float, str, tuple, list, dict, types.FunctionType)


class Fingerprinter:
    """`file_names` collects what may name a file in all that it has been shown, and `sourceless` its bytecode."""

    def __init__(self, root: Path, sources: Sources, side_effects: SideEffects) -> None:
        self._root, self._sources, self._side_effects = root, sources, side_effects
        self._open: list[int] = []
        self._visited: dict[int, Any] = {}
        self._exact = False
        self.file_names = FileNames()
        self.sourceless: list[types.CodeType] = []

    def entry_point(self, function: Any) -> Any:
        """`train` and `prepare` are read even when a library provides them."""
        return self._code(function, read_installed=True) if is_code(function) else self.value(function)

    def beyond_labels(self, space: Mapping[str, Any]) -> list[str]:
        """Give the code in a search space that its labels do not pin down. A class is labelled by name alone."""
        held = list(held_by(space, {}))
        for each in held:
            texts = each.values() if isinstance(each, dict) else each if isinstance(each, list | tuple) else [each]
            self.value([text for text in texts if isinstance(text, str | Path)])
        weights = [each for each in held if type(each).__name__ == "Parameter"]
        own = [each for each in held if is_own(each) or is_own(type(each))]
        described = [(each, key_of(self.value(each))) for each in (*own, *weights)]
        return sorted(digest for each, digest in described if not _is_in_label(each, _LABELLED_CALLS))

    def value(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float):
            return repr(value)
        if isinstance(value, str | Path):
            text = str(value).replace(str(self._root), ".") if self._root.parent != self._root else str(value)
            self.file_names.add_text(text, is_path=isinstance(value, Path))
            return [text] if self._exact else text
        if id(value) in self._open:
            return "..."
        if len(self._open) > _SHALLOW:
            # Down here, going through shared objects again could take for ever.
            if id(value) in self._visited:
                return "..."
            self._visited[id(value)] = value
        self._open.append(id(value))
        try:
            described = self._compound(value)
            is_container = isinstance(value, list | tuple | set | Mapping) and is_own(type(value))
            has_methods = is_container and any(is_own(each) and file_of(each) for each in vars(type(value)).values())
            return [described, self.value(type(value))] if has_methods else described
        except Exception:
            # Nothing is known of this value, so it may have changed.
            return uuid.uuid4().hex
        finally:
            self._open.pop()

    def _compound(self, value: Any) -> Any:
        match value:
            case list() | tuple():
                return [self.value(item) for item in value]
            case set() | frozenset():
                return sorted(key_of(self.value(item)) for item in value)
            case Mapping():
                items = [key_of(self.value(key), self.value(item)) for key, item in list(value.items())]
                factory = getattr(value, "default_factory", None) if self._exact else None
                return [items, self.value(factory)] if self._exact else sorted(items)
            case functools.partial():
                return self.value((value.func, value.args, value.keywords))
            case types.MethodType():
                return self.value((value.__func__, value.__self__))
            case staticmethod() | classmethod():
                return self.value(value.__func__)
            case property():
                return self.value((value.fget, value.fset))
            case types.ModuleType():
                return self._module(value)
            case logging.Logger():
                return value.name
            case types.CodeType():
                steps, constants, names = compiled(value)
                return [steps.hex(), names, self.value(constants)]
        if is_code(value):
            return self._code(value, read_installed=False)
        if hasattr(type(value), "__array__"):
            return self._array(value)
        state = getattr(value, "__dict__", None)
        shown = self.value(state) if state else steady_repr(value)
        hidden = _hidden_state(value, has_attributes=bool(state))
        return [self.value(type(value)), shown, *([] if hidden is None else [self.value(hidden)])]

    def _array(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            value = value.detach().cpu().to_dense().resolve_conj()
            value = value.float() if value.dtype == torch.bfloat16 else value
        array = value.__array__()
        content = (
            key_of(self.value(array.tolist())) if array.dtype.hasobject else hashlib.sha256(array.tobytes()).hexdigest()
        )
        # A table's names and a masked array's mask are not among its numbers.
        names = ("column_names",) if hasattr(value, "column_names") else ("columns", "index", "mask")
        labels = [each for name in names if not callable(each := getattr(value, name, len))]
        return [str(array.dtype), array.shape, content, *map(self.value, labels)]

    def _module(self, module: types.ModuleType) -> Any:
        if not (is_own(module) and (file := file_of(module))):
            return module.__name__
        files = {file, *self._sources.imported(file, [self._sources.tree(file)])}
        for each in files:
            self.file_names.add_code(each, [self._sources.tree(each)])
        return self._sources.whole(files)

    def _code(self, code: Any, *, read_installed: bool) -> Any:
        file, enclosed = file_of(code), _enclosed(code)
        if file and is_installed(file) and not read_installed:
            return [code.__module__, code.__qualname__, self.value(enclosed)]
        name, line = (
            (code.__name__, None) if inspect.isclass(code) else (code.__code__.co_name, code.__code__.co_firstlineno)
        )
        if not (file and (definitions := find_definitions(self._sources.tree(file), name, line))):
            return [code.__qualname__, self._without_source(code), self.value(enclosed)]
        reaches = [self._sources.reach(file, each, enclosed=list(enclosed)) for each in definitions]
        unexplained: dict[str, Any] = {}
        for reach in reaches if is_own(code) else ():
            unexplained |= self._side_effects.unexplained(code, reach)
            self.file_names.add_code(file, [reach.definition, *reach.statements])
            for module in reach.modules:
                self.file_names.add_code(module, [self._sources.tree(module)])
        described = [[self._sources.syntax(each) for each in reaches], self.value(enclosed)]
        return [*described, self._exactly(unexplained)] if unexplained else described

    def _exactly(self, values: Mapping[str, Any]) -> Any:
        """Here the order of a dict counts, and "1" is not 1."""
        if self._exact:
            # Those that are being described already would only be gone through again, once for each function.
            values = {name: each for name, each in values.items() if id(each) not in self._visited}
        self._visited.update((id(each), each) for each in values.values() if is_code(each) or not _is_small(each))
        with attributes_set(self, _exact=True):
            return {name: self.value(values[name]) for name in sorted(values)}

    def _without_source(self, code: Any) -> Any:
        """In a notebook there is no file, so the bytecode and the values that it names stand for the syntax."""
        if not inspect.isclass(code):
            self.sourceless += [code.__code__] if is_own(code) else []
            for text in operands(code.__code__, "LOAD_CONST") if is_own(code) else ():
                self.file_names.add_text(text)
            parts: list[Any] = [code.__code__, globals_of(code, sorted(global_names(code.__code__)))]
            modules = map(sys.modules.get, sorted(operands(code.__code__, "IMPORT_NAME")))
            defaults = [*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()]
            if "<locals>" not in code.__qualname__ and any(each is not None for each in defaults):
                parts.append(defaults)
            return self.value([*parts, *filter(is_own, modules)])
        if not is_own(code):
            return code.__module__
        members = {name: each for name, each in vars(code).items() if is_code(each) or name[:2] != "__"}
        members.pop("_abc_impl", None)
        bases = [*filter(is_own, code.__bases__)]
        return self.value(members | {"<bases>": bases} if bases else members)


def compiled(code: types.FunctionType | types.CodeType) -> tuple[Any, ...]:
    """Give what tells code apart without its source. File names and line numbers are left out, so it may move."""
    if isinstance(code, types.CodeType):
        return code.co_code, code.co_consts, code.co_names
    named = {name: each for name, each in globals_of(code, code.__code__.co_names).items() if isinstance(each, _PLAIN)}
    return code.__code__, code.__defaults__, code.__kwdefaults__, list(cells_of(code).values()), named


def steady_repr(value: object) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def _is_in_label(code: Any, calls: int) -> bool:
    """Say whether `compiled` holds all of the user's code and values that a function uses."""
    if not (inspect.isfunction(code) and calls) or operands(code.__code__, "IMPORT_NAME"):
        return False
    *_, shown = compiled(code)
    for name, value in globals_of(code, global_names(code.__code__)).items():
        is_library = inspect.ismodule(value) or getattr(value, "__name__", None) == name
        if name not in shown and (is_own(value) or not is_library):
            return False
    return all(_is_in_label(each, calls - 1) for each in held_by(shown, {}) if is_own(each))


def _is_small(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | Path)


def _hidden_state(value: Any, *, has_attributes: bool) -> Any:
    """Give what pickle would save of an object, if its attributes, or else its repr, leave some of that out."""
    if isinstance(value, enum.Enum):
        return None
    if not has_attributes and not re.search(r" at 0x|\.\.\.|^<", repr(value)) and not is_own(type(value)):
        return None
    try:
        reduced: str | tuple[Any, ...] = value.__reduce_ex__(4)
    except TypeError:
        return None
    if isinstance(reduced, str):
        return None
    make, arguments, state, *items = [*reduced, None]
    if make is copyreg.__newobj__ and len(arguments) == 1 and isinstance(state, dict | None) and not any(items):  # type: ignore[attr-defined]
        return None
    return arguments, state, [list(each or ()) for each in items[:2]]


def _enclosed(code: Any) -> dict[str, Any]:
    """Give the values that a function, or the methods of a class, took from the call that made them."""
    if inspect.isclass(code):
        methods = filter(inspect.isfunction, vars(code).values()) if "<locals>" in code.__qualname__ else ()
        return {name: value for method in methods for name, value in _enclosed(method).items() if name != "__class__"}
    defaults = {"<defaults>": (code.__defaults__, code.__kwdefaults__)} if "<locals>" in code.__qualname__ else {}
    return cells_of(code) | defaults
