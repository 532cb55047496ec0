"""Reads off Python source what a definition reaches: statements of its own file, and other project files."""

import ast
import dis
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Sources:
    """Parses each file once, and keeps the text that it parsed."""

    def __init__(self, import_paths: Sequence[Path]) -> None:
        self._import_paths = import_paths
        self._trees: dict[Path, ast.Module] = {}
        self.texts: dict[Path, bytes] = {}

    def tree(self, file: Path) -> ast.Module:
        if file not in self._trees:
            self.texts[file] = file.read_bytes()
            self._trees[file] = _WithoutProse().visit(ast.parse(self.texts[file], str(file)))
        return self._trees[file]

    def reach(self, file: Path, definition: Definition, *, enclosed: Sequence[str] = ()) -> list[str]:
        """Give the syntax of a definition and of all that it reaches. `enclosed` names come from a closure."""
        statements = list(_top_level(self.tree(file)))
        reached: dict[int, ast.AST] = {}
        pending, seen = (_globals_used(definition) | {"*"}) - set(enclosed), set(enclosed)
        while pending:
            name = pending.pop()
            seen.add(name)
            for position, (statement, defines) in enumerate(statements):
                if name in defines and position not in reached:
                    reached[position] = statement
                    pending |= _globals_used(statement) - seen
        nodes = [definition, *(reached[position] for position in sorted(reached))]
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        own = [ast.unparse(node) for node in nodes if node not in imports]
        return [*own, *sorted(map(ast.unparse, imports)), *self._imported(file, nodes)]

    def _imported(self, file: Path, nodes: Sequence[ast.AST]) -> list[str]:
        """Give the whole syntax of each project file that the nodes import, directly or not."""
        texts, seen = [], {file}
        pending = [found for node in nodes for found in self._files_imported(file, node)]
        while pending:
            if (module := pending.pop()) not in seen:
                seen.add(module)
                tree = self.tree(module)
                texts.append(f"{module.stem}\n{ast.unparse(tree)}")
                pending.extend(self._files_imported(module, tree))
        return sorted(texts)

    def _files_imported(self, file: Path, node: ast.AST) -> Iterator[Path]:
        for child in ast.walk(node):
            if isinstance(child, ast.Import):
                bases, modules = self._import_paths, [alias.name for alias in child.names]
            elif isinstance(child, ast.ImportFrom):
                bases = file.parents[child.level - 1 : child.level] if child.level else self._import_paths
                modules = [f"{child.module or ''}.{alias.name}" for alias in child.names]
            else:
                continue
            for base in bases:
                for module in modules:
                    yield from _files_of(base, module)


def find_definitions(tree: ast.Module, name: str, line: int | None) -> list[Definition]:
    """Find the definitions of that name: those that start on `line` if any do. Lambdas on one line are alike."""
    named = [node for node in ast.walk(tree) if isinstance(node, _SCOPES) and getattr(node, "name", "<lambda>") == name]
    on_line = [
        node for node in named if line in (node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ())))
    ]
    return on_line or named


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
                    ours |= _defined(single)
                elif module != "__future__":
                    yield single, _defined(single)
        elif not (isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"):
            yield statement, _defined(statement) - ours


def _defined(node: ast.AST) -> set[str]:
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
    return {name for child in ast.iter_child_nodes(node) for name in _defined(child)}


def _root(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _globals_used(node: ast.AST) -> set[str]:
    """Ask the compiler, which knows that a parameter or a local variable hides a global of the same name."""
    try:
        return global_names(compile(ast.unparse(node), "<reach>", "exec", dont_inherit=True))
    except SyntaxError:
        # A nested function with `nonlocal` does not compile by itself.
        return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def global_names(code: types.CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(global_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _files_of(base: Path, module: str) -> Iterator[Path]:
    """Give the files under `base` that importing a dotted name runs."""
    for part in filter(None, module.split(".")):
        if (base / part / "__init__.py").is_file():
            yield base / part / "__init__.py"
        elif (base / f"{part}.py").is_file():
            yield base / f"{part}.py"
            return
        base /= part
