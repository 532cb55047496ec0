"""Reads off Python source what a definition reaches: statements of its own file, and other project files."""

import ast
import dis
import importlib.util
import os
import re
import types
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TypeGuard

from sweepfleet.orchestrator.fleet.origins import is_installed
from sweepfleet.orchestrator.fleet.unparsing import unparse

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Reach:
    """A definition, the statements of its file that bind the names which it uses, and the files that they import."""

    file: Path
    definition: Definition
    statements: Sequence[ast.stmt]
    names: frozenset[str]
    modules: frozenset[Path]


class Sources:
    """Parses each file once. `shown` has the nodes whose syntax has been asked for, and `texts` their files."""

    def __init__(self, import_paths: Sequence[Path]) -> None:
        self._import_paths = import_paths
        self.texts: dict[Path, bytes] = {}
        self.shown: dict[ast.AST, Path] = {}
        self._text = cache(Path.read_bytes)
        self.tree = cache(self._parse)
        self.top_level = cache(lambda file: list(_top_level(self.tree(file))))
        self._binders = cache(self._index)
        self._imports = cache(lambda file, node: list(self._files_imported(file, node)))
        self._compiled = cache(self._compile)

    def reach(self, file: Path, definition: Definition, *, enclosed: Sequence[str] = ()) -> Reach:
        """`enclosed` names come from a closure."""
        reached: dict[int, ast.stmt] = {}
        pending, seen = {"*", *globals_used(definition)} - set(enclosed), set(enclosed)
        while pending:
            name = pending.pop()
            seen.add(name)
            for position, statement in self._binders(file).get(name, {}).items():
                if position not in reached:
                    reached[position] = statement
                    pending |= globals_used(statement) - seen
        nodes = [reached[position] for position in sorted(reached)]
        modules = self.imported(file, [definition, *nodes])
        return Reach(file, definition, nodes, frozenset(seen - set(enclosed)), modules)

    def binding(self, file: Path, name: str) -> list[ast.stmt]:
        """Give the statements at the top level that bind or alter a name."""
        return list(self._binders(file).get(name, {}).values())

    def syntax(self, reach: Reach) -> list[str]:
        self.texts[reach.file] = self._text(reach.file)
        nodes = [reach.definition, *reach.statements]
        self.shown |= dict.fromkeys(nodes, reach.file)
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        own = [unparse(node) for node in nodes if not isinstance(node, ast.Import | ast.ImportFrom)]
        return [*own, *sorted(map(unparse, imports)), *self.whole(reach.modules)]

    def whole(self, files: Collection[Path]) -> list[str]:
        self.texts |= {file: self._text(file) for file in files}
        self.shown |= {statement: file for file in files for statement in self.tree(file).body}
        return sorted(f"{file.stem}\n{unparse(self.tree(file))}" for file in files)

    def statements_in_use(self) -> list[ast.stmt]:
        """Give the statements of `texts`, apart from the functions and classes whose syntax nobody has asked for."""
        statements = (statement for file in self.texts for statement in self.tree(file).body)
        return [
            statement
            for statement in statements
            if not isinstance(statement, _SCOPES) or not self.shown.keys().isdisjoint(ast.walk(statement))
        ]

    def libraries(self) -> dict[str, str]:
        """Give the names that the `shown` code imports from outside the user's files, each with its full name."""
        found: dict[str, str] = {}
        for node, file in ((node, file) for top, file in self.shown.items() for node in ast.walk(top)):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                for alias in () if self._imports(file, node) else node.names:
                    module = ".".join(filter(None, (getattr(node, "module", None), alias.name)))
                    found |= dict.fromkeys(defined(alias), module)
        return found

    def imported(self, file: Path, nodes: Sequence[ast.AST]) -> frozenset[Path]:
        """Give each other file of the user's that the nodes import, directly or not."""
        seen = {file}
        pending = [found for node in nodes for found in self._imports(file, node)]
        while pending:
            if (module := pending.pop()) not in seen:
                seen.add(module)
                pending.extend(self._imports(module, self.tree(module)))
        return frozenset(seen - {file})

    def is_current(self, file: Path, code: types.CodeType) -> bool:
        """Say whether the file still compiles to this code. It may have been edited since it was imported."""
        return _essence(code) in self._compiled(file).get(code.co_name, ())

    def _index(self, file: Path) -> dict[str, dict[int, ast.stmt]]:
        binders: dict[str, dict[int, ast.stmt]] = defaultdict(dict)
        for position, (statement, names) in enumerate(self.top_level(file)):
            for name in names:
                binders[name][position] = statement
        return binders

    def _parse(self, file: Path) -> ast.Module:
        try:
            tree: ast.Module = _WithoutProse().visit(ast.parse(self._text(file), str(file)))
        except SyntaxError:
            # It cannot be imported either, so none of it runs until it is mended.
            return ast.Module([], [])
        return tree

    def _compile(self, file: Path) -> dict[str, list[object]]:
        found = defaultdict(list)
        if self.tree(file).body:
            for code in nested_code(compile(self._text(file), file, "exec", dont_inherit=True)):
                found[code.co_name].append(_essence(code))
        return found

    def _files_imported(self, file: Path, node: ast.AST) -> Iterator[Path]:
        for child in ast.walk(node):
            match child:
                case ast.Import():
                    modules = [alias.name for alias in child.names]
                case ast.ImportFrom():
                    modules = [f"{child.module or ''}.{alias.name}" for alias in child.names]
                case ast.Call(args=[name, *_]) if last_name(child.func) in ("import_module", "__import__"):
                    yield from (
                        each for each in self._files_named(file, name) if is_installed(file) or not is_installed(each)
                    )
                    continue
                case _:
                    continue
            level = getattr(child, "level", 0)
            for module in modules:
                for base in file.parents[level - 1 : level] if level else self._bases(module):
                    yield from (each for each in _files_of(base, module) if level or not is_installed(each))

    def _files_named(self, file: Path, name: ast.expr) -> Iterator[Path]:
        """Give every file that a name which is worked out at run time may stand for."""
        pattern = as_pattern(name)
        known = pattern.rpartition(".")[0] if "*" in pattern else pattern
        known = known.partition("*")[0]
        for base in [file.parent] if pattern.startswith(".") else self._bases(known):
            yield from _files_of(base, known)
            if "*" in pattern:
                yield from _files_under(base.joinpath(*known.split(".")))

    def _bases(self, module: str) -> Sequence[Path]:
        """A package outside the project is the user's too, unless it is installed."""
        package = module.partition(".")[0]
        if package in ("", "sweepfleet", "__main__") or any(any(_files_of(b, module)) for b in self._import_paths):
            return self._import_paths
        try:
            spec = importlib.util.find_spec(package)
        except ValueError:
            spec = None
        places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
        return [path.parent for place in places if (path := Path(place)).is_absolute() and not is_installed(path)]


def find_definitions(tree: ast.Module, name: str, line: int | None) -> list[Definition]:
    """Find the definitions of that name: those that start on `line` if any do. Lambdas on one line are alike."""
    named = _definitions(tree).get(name, [])
    on_line = [
        node for node in named if line in (node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ())))
    ]
    return on_line or named


@lru_cache(maxsize=64)
def _definitions(tree: ast.Module) -> dict[str, list[Definition]]:
    found = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, _SCOPES):
            found[getattr(node, "name", "<lambda>")].append(node)
    return found


class _WithoutProse(ast.NodeTransformer):
    """Drops docstrings and the annotations of functions, which change no result."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.arg):
            node.annotation = None
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.returns = None
        blocks = [field for field in ("body", "finalbody") if getattr(node, field, None)]
        super().generic_visit(node)
        for field in blocks:
            if not getattr(node, field):
                setattr(node, field, [ast.Pass(lineno=1, col_offset=0)])
        return node


def _top_level(tree: ast.Module) -> Iterator[tuple[ast.stmt, set[str]]]:
    """Give each statement with the names that it binds or alters. An import counts name by name."""
    ours: set[str] = set()
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            module = getattr(statement, "module", None)
            for alias in statement.names:
                single = type(statement)(**{**vars(statement), "names": [alias]})
                if (module or alias.name).partition(".")[0] == "sweepfleet":
                    ours |= defined(single)
                elif module != "__future__":
                    yield single, defined(single)
        elif not is_main_block(statement):
            yield statement, defined(statement) - ours


def is_main_block(statement: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def defined(node: ast.AST) -> set[str]:
    """Give the names that a statement binds, or alters in plain sight."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {node.name}
        case ast.alias():
            return {(node.asname or node.name).partition(".")[0]}
        case ast.Name(ctx=ast.Store()):
            return {node.id}
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return _root(node)
        case ast.Expr(value=ast.Call(func=ast.Attribute() as method)):
            return _root(method)
    if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in defined(child)}


def _root(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


@lru_cache(maxsize=4096)
def globals_used(node: ast.AST) -> frozenset[str]:
    """Ask the compiler, which knows that a parameter or a local variable hides a global of the same name."""
    try:
        return frozenset(global_names(compile(ast.unparse(node), "<reach>", "exec", dont_inherit=True)))
    except SyntaxError:
        # A nested function with `nonlocal` does not compile by itself.
        return frozenset(child.id for child in ast.walk(node) if isinstance(child, ast.Name))


def global_names(code: types.CodeType) -> set[str]:
    return operands(code, "LOAD_GLOBAL", "LOAD_NAME")


def operands(code: types.CodeType, *operations: str) -> set[str]:
    steps = (step for each in nested_code(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname in operations and isinstance(step.argval, str)}


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _essence(code: types.CodeType) -> object:
    constants = [_essence(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return code.co_name, code.co_code, code.co_names, constants


def last_name(node: ast.AST) -> str:
    """Give "load" for `load` and for `torch.load`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def as_pattern(node: ast.AST) -> str:
    """Give the text that an expression makes, with * for what is known only at run time."""
    match node:
        case ast.Constant(value=str(text)):
            return re.sub(r"\{\w*\}|%[sd]", "*", text)
        case ast.JoinedStr():
            return "".join(map(as_pattern, node.values))
        case ast.BinOp(op=ast.Add()):
            return as_pattern(node.left) + as_pattern(node.right)
    return "*"


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in folders
        folders[:] = [] if is_environment else [name for name in folders if name.isidentifier()]
        yield from (Path(parent, name) for name in names if name.endswith(".py"))


def _files_of(base: Path, module: str) -> Iterator[Path]:
    """Give the files under `base` that importing a dotted name runs."""
    for part in filter(None, module.split(".")):
        if (base / part / "__init__.py").is_file():
            yield base / part / "__init__.py"
        elif (base / f"{part}.py").is_file():
            yield base / f"{part}.py"
            return
        base /= part
