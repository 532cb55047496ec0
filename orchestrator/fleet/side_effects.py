"""Finds the values that a definition uses and that its syntax does not explain.

The syntax says `LOSSES = {}`, and a decorator, a class hook, an alias or a setter fills it from somewhere else.
Such a value is fingerprinted as it is. Other values are not, since one like `time.time()` differs in every process.
"""

import ast
import enum
import gc
import inspect
import logging
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweepfleet.orchestrator.fleet.origins import cells_of, file_of, is_code, is_own, library_of
from sweepfleet.orchestrator.fleet.syntax import (
    Reach,
    Sources,
    defined,
    global_names,
    globals_used,
    is_main_block,
    last_name,
    operands,
)
from sweepfleet.orchestrator.fleet.unparsing import unparse

Namespace = Mapping[str, Any]

_BY_NAME = {"globals", "exec", "eval"}
_IMPORTERS = {"import_module", "__import__", "run_path", "exec_module"}
_LIBRARY_SETTER = re.compile(r".*seed.*|set_.*|environ|putenv")
_FILE_READER = re.compile(r"open|read(_\w+)?|(safe_)?load(txt)?|genfromtxt|fromfile")


class SideEffects:
    """`module` is the one that made the fleet."""

    def __init__(self, sources: Sources, module: types.ModuleType | None) -> None:
        self._sources = sources
        self._fleet_file = module and file_of(module)
        loaded = [each for each in list(sys.modules.values()) if inspect.ismodule(each) and is_own(each)]
        self._namespaces = {file_of(each): vars(each) for each in [*loaded, *filter(None, [module])]}

    def unexplained(self, code: Any, reach: Reach) -> dict[str, Any]:
        """Give those values by name. `reach` is that of the function or class `code`."""
        namespace = code.__globals__ if inspect.isfunction(code) else self._namespaces.get(reach.file, {})
        used = _Uses()
        for node in (reach.definition, *reach.statements):
            used.note(ast.walk(node))
        judge = _Judge(self._sources, *self._run_besides(reach, namespace), "__subclasses__" in used.words)
        names = {*reach.names, *namespace} if used.looks_up_by_name else reach.names
        found = judge.in_file(reach.file, namespace, names, reach.statements)
        found |= judge.in_definition(reach.file, code, reach.definition, namespace)
        for file in reach.modules:
            values = judge.in_module(file, self._namespaces.get(file, {}))
            found |= {f"{file.stem}.{name}": value for name, value in values.items()}
        if used.words & {"environ", "getenv"} and judge.others.words & {"environ", "putenv"}:
            found |= {f"${name}": os.environ[name] for name in used.texts & judge.others.texts & os.environ.keys()}
        # The block counts even where it has not run, so that `plan` sees an edit that is meant for the script.
        bound = {name for name in names if not isinstance(namespace.get(name), types.ModuleType | logging.Logger)}
        if lines := [unparse(each) for each in self._main_block(reach.file) if defined(each) & bound]:
            found["__main__"] = lines
        return found

    def _run_besides(self, reach: Reach, namespace: Namespace) -> tuple["_Uses", "_Uses"]:
        """Follow the statements that the syntax leaves out: all of them, and those outside the main block."""
        everywhere, early, reached = _Uses(), _Uses(), {reach.definition, *reach.statements}
        files = {reach.file, self._fleet_file or reach.file}
        files.update(*(self._sources.imported(file, [self._sources.tree(file)]) for file in files))
        for file in files - reach.modules:
            names = namespace if file == reach.file else self._namespaces.get(file, {})
            for statement, _ in self._sources.top_level(file):
                if statement not in reached:
                    everywhere.run(statement, names)
                    early.run(statement, names)
            for statement in self._main_block(file):
                everywhere.run(statement, names)
                everywhere.rebound |= defined(statement) if file == reach.file else set()
        return everywhere, early

    def _main_block(self, file: Path) -> list[ast.stmt]:
        blocks = filter(is_main_block, self._sources.tree(file).body if file == self._fleet_file else ())
        return [statement for block in blocks for statement in (*block.body, *block.orelse)]


@dataclass
class _Uses:
    """What some statements, and the user's functions that they may call, can lay hands on."""

    objects: dict[int, Any] = field(default_factory=dict)
    words: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    rebound: set[str] = field(default_factory=set)
    attributes_set: set[str] = field(default_factory=set)
    cells_set: set[int] = field(default_factory=set)
    looks_up_by_name: bool = False

    @property
    def libraries(self) -> set[str | None]:
        found = (each for each in self.objects.values() if inspect.ismodule(each) or callable(each))
        return set(map(library_of, found)) - {None, "builtins"}

    def note(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.words.add(last_name(node))
            match node:
                case ast.Constant(value=str(text)):
                    self.texts.add(text)
                case ast.Attribute(ctx=ast.Store()):
                    self.attributes_set.add(node.attr)
                case ast.NamedExpr(target=ast.Name(name)) | ast.MatchAs(name=str(name)):
                    self.rebound.add(name)
                case ast.Call(func=ast.Name(name)) if name in _BY_NAME or (
                    name in ("vars", "locals") and not node.args
                ):
                    self.looks_up_by_name = True
                case ast.Attribute(value=ast.Name("sys"), attr="modules"):
                    self.looks_up_by_name = True

    def run(self, statement: ast.stmt, namespace: Namespace) -> None:
        nodes = list(_evaluated(statement, namespace))
        self.note(nodes)
        names = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)}
        names |= {last_name(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
        pending = list(_look_up(namespace, names, set(map(last_name, nodes))))
        while pending:
            for value in held_by(pending.pop(), self.objects):
                if inspect.isfunction(value) and is_own(value):
                    pending.extend(self._call(value))
                elif inspect.isroutine(value):
                    self.words.add(getattr(value, "__name__", ""))

    def _call(self, function: types.FunctionType) -> Iterator[Any]:
        code = function.__code__
        names, attributes = global_names(code), operands(code, "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
        self.words |= names | attributes
        self.texts |= operands(code, "LOAD_CONST")
        self.rebound |= operands(code, "STORE_GLOBAL")
        self.attributes_set |= operands(code, "STORE_ATTR")
        stored = operands(code, "STORE_DEREF")
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self.cells_set |= {id(cell) for name, cell in cells if name in stored}
        self.looks_up_by_name |= bool(names & _BY_NAME) or ("sys" in names and "modules" in attributes)
        yield from _look_up(sys.modules, operands(code, "IMPORT_NAME"), attributes)
        yield from _look_up(function.__globals__, names, attributes)


@dataclass(frozen=True)
class _Judge:
    """Compares values with the statements that bind them, knowing what `others` may have done besides."""

    sources: Sources
    others: _Uses
    early: _Uses
    lists_subclasses: bool

    def in_file(
        self, file: Path, namespace: Namespace, names: Iterable[str], reached: Sequence[ast.stmt]
    ) -> dict[str, Any]:
        found: dict[str, Any] = {}
        derived: dict[str, Sequence[ast.stmt]] = {}
        starred, in_reach = self.sources.binding(file, "*"), set(reached)
        for name in sorted(namespace.keys() & names):
            value = namespace[name]
            if name.startswith("__") or _is_ours(value) or isinstance(value, logging.Logger):
                continue
            statements = [each for each in self.sources.binding(file, name) if each in in_reach]
            if not (statements or starred) or any(self._has_input(each, namespace) for each in statements):
                found[name] = value
            else:
                found |= self._in_binding(file, name, value, statements, rebound=name in self.others.rebound)
                derived[name] = statements
        # What was computed from such a value may have been computed from an earlier state of it.
        doubtful = {name.partition(".")[0] for name in found}
        while more := {n for n, each in derived.items() if any(doubtful & globals_used(s) for s in each)} - doubtful:
            doubtful |= more
            found |= {name: namespace[name] for name in more if not inspect.ismodule(namespace[name])}
        return found

    def in_definition(self, file: Path, code: Any, definition: ast.AST, namespace: Namespace) -> dict[str, Any]:
        """Give the attributes and defaults of a function or a class that were not written where it is defined."""
        if not is_own(code):
            return {}
        if inspect.isclass(code):
            assert isinstance(definition, ast.ClassDef)
            found = self._in_class(file, "", code, definition)
            if "<locals>" in code.__qualname__:
                written = {name for each in definition.body if not _is_literal(each) for name in defined(each)}
                found |= {f".{name}": each for name, each in _members(code) if name in written and not is_code(each)}
                found |= {"<bases>": bases} if (bases := [*filter(is_own, code.__bases__)]) else {}
            return found
        found = {f".{name}": value for name, value in vars(code).items() if not name.startswith("__")}
        if not self.sources.is_current(file, code.__code__):
            found["<loaded>"] = code.__code__
        assert isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        named = {node.id for node in ast.walk(definition.args) if isinstance(node, ast.Name)}
        defaults = (code.__defaults__, code.__kwdefaults__)
        unbound = named - namespace.keys() - code.__builtins__.keys()
        if "<locals>" not in code.__qualname__ and (
            unbound or named & self.others.rebound or self._is_touched(defaults)
        ):
            found["<defaults>"] = defaults
        return found

    def in_module(self, file: Path, namespace: Namespace) -> dict[str, Any]:
        """The whole syntax of an imported file counts, so only what other files did to it is left."""
        found: dict[str, Any] = {}
        rebound = self.others.rebound | self.others.attributes_set
        for name, value in list(namespace.items()):
            statements = self.sources.binding(file, name)
            is_rebound = name in rebound or "setattr" in self.others.words
            if statements and not _is_ours(value) and (is_rebound or self._is_touched(value)):
                found |= self._in_binding(file, name, value, statements, rebound=is_rebound)
        return found

    def _in_binding(
        self, file: Path, name: str, value: Any, statements: Sequence[ast.stmt], *, rebound: bool
    ) -> dict[str, Any]:
        match statements:
            case _ if inspect.ismodule(value):
                return {}
            case [ast.Assign(value=literal) | ast.AnnAssign(value=ast.expr() as literal) as one] if _is_literal(one):
                return {} if _is_same(ast.literal_eval(literal), value) else {name: value}
            case [ast.ClassDef() as definition] if inspect.isclass(value) and value.__name__ == definition.name:
                return {name: value} if rebound else self._in_class(file, name, value, definition)
            case [ast.FunctionDef(decorator_list=[]) as definition]:
                is_it = inspect.isfunction(value) and value.__code__.co_name == definition.name
                if is_it and (rebound or not self.sources.is_current(file, value.__code__)):
                    return {name: value}
                return {} if is_it and not (vars(value) or self._is_touched(value)) else {name: value}
        return {name: value} if rebound or self.others.looks_up_by_name or self._is_touched(value) else {}

    def _in_class(self, file: Path, name: str, cls: type, definition: ast.ClassDef) -> dict[str, Any]:
        found: dict[str, Any] = {}
        is_touched = id(cls) in self.others.objects
        for member, value in _members(cls):
            statements = [each for each in definition.body if member in defined(each)]
            is_set = is_touched and (member in self.others.attributes_set or "setattr" in self.others.words)
            if statements:
                rebound = is_set and not is_code(value)
                found |= self._in_binding(file, f"{name}.{member}", value, statements, rebound=rebound)
            elif is_set or (not member.startswith("_") and type(cls) is type):
                found[f"{name}.{member}"] = value
        if self.lists_subclasses:
            found[f"{name}.<subclasses>"] = list(_subclasses(cls))
        return found

    def _is_touched(self, value: Any) -> bool:
        """Say whether the value holds anything that can be altered, and that the other statements can get at."""
        anything = not self.others.words.isdisjoint(_IMPORTERS)
        for each in held_by(value, {}):
            if inspect.isfunction(each):
                if not self.others.cells_set.isdisjoint(map(id, each.__closure__ or ())):
                    return True
            elif (anything or id(each) in self.others.objects) and _is_alterable(each):
                return True
        return False

    def _has_input(self, statement: ast.stmt, namespace: Namespace) -> bool:
        """Say whether a statement reads a file, or calls a library that another one has seeded or set up."""
        if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.With | ast.Try | ast.If | ast.For):
            return False
        own = _Uses()
        own.run(statement, namespace)
        is_set_up = any(map(_LIBRARY_SETTER.fullmatch, self.early.words)) and own.libraries & self.early.libraries
        return any(isinstance(node, ast.Call) for node in ast.walk(statement)) and bool(
            is_set_up or any(map(_FILE_READER.fullmatch, own.words))
        )


def held_by(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Give a value and all that it holds, apart from the `seen`. A function does not hold its globals."""
    pending = [value]
    while pending:
        each = pending.pop()
        if id(each) in seen or _is_constant(each) or _is_ours(each):
            continue
        seen[id(each)] = each
        yield each
        if inspect.isfunction(each):
            defaults = [*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values()] if is_own(each) else []
            pending += [*cells_of(each).values(), *vars(each).values(), *defaults]
        elif inspect.isclass(each):
            members = (one for name, one in vars(each).items() if inspect.isroutine(one) or name[:2] != "__")
            pending += [*members, *each.__bases__, type(each)] if is_own(each) else []
        elif not isinstance(each, types.ModuleType | types.FrameType | types.GeneratorType):
            pending += gc.get_referents(each)


def _evaluated(node: ast.AST, namespace: Namespace, *, handed_over: bool = False) -> Iterator[ast.AST]:
    """Give the nodes that run when a statement does. What is only handed to sweepfleet or to Tune is left out."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        # A decorator may call the function, and so may whoever is given a lambda.
        may_run = not handed_over if isinstance(node, ast.Lambda) else bool(node.decorator_list)
        children = children if may_run else [node.args]
    elif isinstance(node, ast.ClassDef):
        handed_over = False
    elif isinstance(node, ast.Call):
        callee = node.func
        while isinstance(callee, ast.Attribute):
            callee = callee.value
        function = namespace.get(name := last_name(callee), name)
        is_library = isinstance(function, str) or (
            not is_own(function) and (callable(function) or inspect.ismodule(function))
        )
        harmless = _is_ours(function) or name in ("len", "print") or (is_library and library_of(function) == "ray")
        handed_over = harmless or (handed_over and is_library)
        yield from _evaluated(children.pop(0), namespace)
    if not (handed_over and isinstance(node, ast.Name)):
        yield node
    for child in children:
        yield from _evaluated(child, namespace, handed_over=handed_over)


def _look_up(namespace: Namespace, names: Iterable[str], attributes: set[str]) -> Iterator[Any]:
    pending, modules = [namespace[name] for name in names if name in namespace], set()
    while pending:
        yield (value := pending.pop())
        if inspect.ismodule(value) and is_own(value) and value not in modules:
            modules.add(value)
            pending += [vars(value)[name] for name in attributes if name in vars(value)]


def _is_ours(value: Any) -> bool:
    """A fleet holds `train`, but neither calls it nor alters what it uses."""
    name = value.__name__ if inspect.ismodule(value) else (value if is_code(value) else type(value)).__module__
    return str(name).partition(".")[0] == "sweepfleet"


def _is_constant(value: Any) -> bool:
    """What a library hashes by its contents cannot change. A tensor is hashed by its address."""
    kind: Any = type(value)
    if isinstance(value, tuple | frozenset) or inspect.isroutine(value) or is_own(kind):
        return False
    is_hashed = kind.__hash__ not in (None, object.__hash__) and not hasattr(kind, "__setitem__")
    return value is None or is_hashed or isinstance(value, logging.Logger) or kind.__name__ in ("dtype", "_abc_data")


def _is_alterable(value: Any) -> bool:
    if inspect.isclass(value):
        return is_own(value)
    is_code_like = inspect.ismodule(value) or inspect.isroutine(value) or inspect.isdatadescriptor(value)
    return not (is_code_like or isinstance(value, tuple | frozenset | enum.Enum))


def _is_literal(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Name()], value=value) | ast.AnnAssign(value=ast.expr() as value):
            try:
                ast.literal_eval(value)
            except (ValueError, TypeError):
                return False
            return True
    return False


def _is_same(literal: Any, value: Any) -> bool:
    if type(literal) is not type(value):
        return False
    if isinstance(literal, dict):
        return _is_same(list(literal.items()), list(value.items()))
    if isinstance(literal, list | tuple):
        return len(literal) == len(value) and all(map(_is_same, literal, value))
    return bool(literal == value)


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """Leave out what Python, or a library's base class, puts into a class."""
    for name, value in vars(cls).items():
        is_descriptor = hasattr(type(value), "__get__") or isinstance(value, enum.Enum)
        if (inspect.isfunction(value) and file_of(value) and is_own(value)) or not (is_descriptor or name[:2] == "__"):
            yield name, value


def _subclasses(cls: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(cls)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)
