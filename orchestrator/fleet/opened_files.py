"""Finds the project's files that some code may read, from the names that it holds.

Watching the process would miss what a trial opens on another node, and whatever Arrow or DuckDB opens.
"""

import ast
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from sweepfleet.orchestrator.fleet.syntax import as_pattern, last_name

_LONGEST_CONFIGURATION = 1_000_000
_CONFIGURATION = {".cfg", ".ini", ".json", ".sql", ".toml", ".yaml", ".yml"}
_NEVER = re.compile(r"sweepfleet\.toml|\.env.*|(secret|credential|password)s?\.\w+|.*\.(log|lock|pid|pyc)|\.DS_Store")
_QUOTED = re.compile(r"""['"]([^'"\n]+)['"]""")
_TESTS = {"exists", "is_file", "is_dir", "isfile", "isdir"}
_WRITES_ITSELF = {"write_text", "write_bytes", "touch", "mkdir", "unlink"}
_WRITES_ARGUMENT = re.compile(
    r"(save|dump|write|export)\w*|to_(csv|parquet|json|pickle|feather|excel|html)|\w*(FileHandler|Writer|Logger)"
    r"|makedirs|mkdir|remove|unlink|rmtree"
)
_COPIES = {"copy", "copy2", "copyfile", "copytree", "move"}
_TAKES_PATH = re.compile(r"\w*Path|join(path)?|with_name|r?glob|listdir|scandir|walk|dataset|(read|load|scan|from)\w*")
_MAKES_PATH = re.compile(r"\w*Path|str|fspath|join(path)?|with_\w+|resolve|absolute|dirname|abspath|realpath|format")
_JOINS = {"join", "joinpath", "with_name"}
# What a name that is known only at run time may stand for.
_ANY_DATA = {f"*{end}" for end in _CONFIGURATION | {".csv", ".tsv", ".txt", ".parquet", ".npy", ".npz", ".pkl", ".pt"}}
_OUTSIDE = {".csv", ".tsv", ".parquet", ".npy", ".npz", ".xlsx", ".yaml", ".yml", ".toml", ".sql"}
_LISTS = {"iterdir", "listdir", "scandir", "walk", "rglob"}
_ELSEWHERE = re.compile(r"tempfile|Temporary\w+|mkdtemp|\w*checkpoint\w*|get_trial_dir|logdir")

_Vertex = ast.AST | tuple[ast.AST | None, str]


@dataclass
class FileNames:
    """The words in some code that may name a file or a folder. A * stands for what is known only at run time."""

    read: set[str] = field(default_factory=set)
    in_paths: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    folders: set[Path] = field(default_factory=set)
    absolute: set[str] = field(default_factory=set)
    lists_folders: bool = False
    enters_any_folder: bool = False

    def add_text(self, text: str, *, is_path: bool = False) -> None:
        self.read.update(words := list(_words(text)))
        self.in_paths.update(words if is_path or "/" in text else ())
        self.absolute.update(path for path in (text, *_QUOTED.findall(text)) if path.startswith("/"))

    def add_code(self, file: Path, nodes: Iterable[ast.AST]) -> None:
        self.folders.update(file.parents)
        flow = _Flow(nodes)
        self.lists_folders |= any(last_name(node) in _LISTS for node in flow.parents)
        elsewhere = flow.made_from(node for node in flow.parents if any(map(_ELSEWHERE.fullmatch, flow.names_at(node))))
        origins = flow.origins(*(target for target in flow.written if target not in elsewhere))
        self.written.update(word for node in origins if _is_text(node) for word in _words(as_pattern(node)))
        for node, parent in flow.parents.items():
            if _is_text(node) and not isinstance(parent, ast.JoinedStr) and flow.may_be_read(node):
                self.add_text(as_pattern(node), is_path=flow.is_in_path(node))
            elif flow.joins_unknown_name(node):
                is_folder = _last_part(parent) not in (None, node)
                self.enters_any_folder |= is_folder
                self.read |= set() if is_folder else _ANY_DATA

    def find(self, root: Path, written: set[str]) -> set[Path]:
        """Give the files under `root` that are named, and tables named by a full path. An empty one is a marker."""
        found: set[Path] = set()
        read = set(self.read)
        folders = {root, *(folder for folder in self.folders if folder.is_relative_to(root))}
        while new := self._search(folders, read, written) - found:
            found |= new
            for file in new:
                if file.suffix in _CONFIGURATION and file.stat().st_size <= _LONGEST_CONFIGURATION:
                    paths = re.findall(r"[\w*/.-]*[\w*]\.[A-Za-z]\w*", file.read_text("utf-8", errors="replace"))
                    read.update(word for path in paths for word in _words(path))
        return found | self._outside(root, written)

    def _outside(self, root: Path, written: set[str]) -> set[Path]:
        places = {Path(text) for text in self.absolute}
        names = [word for word in self.read if Path(word).suffix in _OUTSIDE]
        places |= {folder / name for folder in places if os.path.isdir(folder) for name in names}  # noqa: PTH112
        return {
            file
            for file in places
            if file.suffix in _OUTSIDE and not (file.is_relative_to(root) or _NEVER.fullmatch(file.name))
            if not _matches(file, written) and os.access(file, os.R_OK) and file.is_file() and file.stat().st_size
        }

    def _search(self, folders: set[Path], read: set[str], written: set[str]) -> set[Path]:
        patterns = [word for word in read if "*" in word and re.search(r"\.\w", word)]
        outputs = [word for word in written if "*" in word and word.strip("*")]

        def matching(folder: Path, *, whole: bool) -> set[Path]:
            entries = [each for each in _entries(folder) if not _NEVER.fullmatch(each.name)]
            files = {each for each in entries if each.name not in written and each.is_file() and each.stat().st_size}
            named = {each for each in files if each.name in read or _matches(each, patterns)}
            whole = whole or (folder not in folders and self._is_read_whole(folder, written, has_named=bool(named)))
            named |= {each for each in files if whole and not each.name.startswith(".")}
            named -= {each for each in named if each.name not in read and _matches(each, outputs)}
            for each in entries:
                takes_any = whole or (self.enters_any_folder and folder in folders)
                is_entered = each.name in read or (takes_any and each.name[0] not in "._" and not each.is_symlink())
                if is_entered and each.is_dir() and not folder.resolve().is_relative_to(each.resolve()):
                    named |= matching(each, whole=whole)
            return named

        return set().union(*(matching(folder, whole=False) for folder in folders))

    def _is_read_whole(self, folder: Path, written: set[str], *, has_named: bool) -> bool:
        leads_on = has_named or any(each.name in self.read for each in _entries(folder))
        return folder.name in self.in_paths - written and (self.lists_folders or not leads_on)


class _Flow:
    """Follows a text through variables and parameters, without regard to order."""

    def __init__(self, nodes: Iterable[ast.AST]) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self._scopes: dict[ast.AST, ast.FunctionDef] = {}
        for parent in (each for node in nodes for each in ast.walk(node)):
            for child in ast.iter_child_nodes(parent):
                self.parents[child] = parent
                if scope := self._scopes.get(parent) or (isinstance(parent, ast.FunctionDef) and parent):
                    self._scopes[child] = scope
        self._functions = {each.name: each for each in self.parents.values() if isinstance(each, ast.FunctionDef)}
        # What each node is made from. A variable, as its scope and name, lies between its uses and its values.
        self._sources: dict[_Vertex, list[_Vertex]] = defaultdict(list)
        for node in dict.fromkeys(self.parents.values()):
            for scope_of_name, name, value in self._bindings(node):
                self._sources[scope_of_name, name].append(value)
        variables = set(self._sources)
        self._users: dict[_Vertex, list[_Vertex]] = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                named: list[_Vertex] = [(self._scopes.get(node), node.id), (None, node.id)]
                self._sources[node] += [each for each in named if each in variables][:1]
            else:
                self._sources[node] = [*self._parts(node)]
        for vertex, sources in self._sources.items():
            for source in sources:
                self._users[source].append(vertex)
        calls = [node for node in self.parents if isinstance(node, ast.Call)]
        self.written = [target for call in calls for target in _written_by(call)]
        tested = [each for call in calls if last_name(call.func) in _TESTS for each in (*_receiver(call), *call.args)]
        self._unread = self._only_used_by([*self.written, *tested])
        self._in_paths = {each for each in variables if any(map(self._is_taken_as_path, self._users[each]))}
        self._from_text = self.made_from(filter(_is_text, self.parents))
        self._from_file = self.made_from(node for node in self.parents if last_name(node) == "__file__")

    def may_be_read(self, text: ast.AST) -> bool:
        match self.parents[text]:
            case ast.Subscript(slice=key) if key is text:
                return False
            case ast.Dict(keys=keys) if text in keys:
                return "." in as_pattern(text)
        return text not in self._unread

    def is_in_path(self, text: ast.AST) -> bool:
        return self._is_taken_as_path(text) or not self._in_paths.isdisjoint(self._users[text])

    def joins_unknown_name(self, path: ast.AST) -> bool:
        """Tell a path such as `HERE / row["file"]`, which leads into the project by a name that the code lacks."""
        if (name := _last_part(path)) is None or path in self._unread or name in self._from_text:
            return False
        if name not in self._from_file:
            return path in self._from_file
        return any(last_name(node) == "__file__" for node in self.origins(path) - self.origins(name))

    def origins(self, *paths: ast.AST) -> set[ast.AST]:
        """Give the nodes that the paths are made from."""
        return _reached(paths, self._sources)

    def made_from(self, origins: Iterable[ast.AST]) -> set[ast.AST]:
        return _reached(origins, self._users)

    def _only_used_by(self, targets: Iterable[ast.AST]) -> set[_Vertex]:
        """Give the targets' parts, and the values of each variable that is used nowhere else."""
        found: set[_Vertex] = set()
        pending: list[_Vertex] = list(targets)
        uses: Counter[_Vertex] = Counter()
        while pending:
            if (vertex := pending.pop()) not in found:
                found.add(vertex)
                uses.update(sources := self._sources[vertex])
                pending += [
                    each for each in sources if isinstance(each, ast.AST) or uses[each] == len(self._users[each])
                ]
        return found

    def _is_taken_as_path(self, node: _Vertex) -> bool:
        match self.parents.get(node) if isinstance(node, ast.AST) else None:
            case ast.BinOp(op=ast.Div()):
                return True
            case ast.Call(func=callee):
                return bool(_TAKES_PATH.fullmatch(last_name(callee)))
        return False

    def _parts(self, path: ast.AST) -> Iterable[ast.AST]:
        """Take `HERE / "a.csv"` apart, but not `read_csv("a.csv")`, which makes something else of its text."""
        match path:
            case ast.Call() if not self._makes_a_path(path):
                return [path.func]
            case ast.Attribute() if isinstance(call := self.parents[path], ast.Call) and call.func is path:
                return [path.value] if self._makes_a_path(call) else ()
            case ast.Call() | ast.BinOp() | ast.Attribute() | ast.IfExp():
                return ast.iter_child_nodes(path)
        return ()

    def _makes_a_path(self, call: ast.Call) -> bool:
        match self._functions.get(last_name(call.func)):
            case ast.FunctionDef(body=[ast.Return(value=ast.expr() as value)]):
                calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
            case _:
                calls = [call]
        return all(_MAKES_PATH.fullmatch(last_name(each.func)) for each in calls)

    def names_at(self, node: ast.AST) -> tuple[str, str]:
        return last_name(node), self._scopes[node].name if node in self._scopes else ""

    def _bindings(self, node: ast.AST) -> Iterator[tuple[ast.AST | None, str, ast.expr]]:
        match node:
            case (
                ast.Assign(targets=[ast.Name(name)], value=value)
                | ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value)
                | ast.withitem(optional_vars=ast.Name(name), context_expr=value)
            ):
                yield self._scopes.get(node), name, value
            case ast.Call(func=ast.Name(name)) if function := self._functions.get(name):
                yield from ((function, to.arg, each) for to, each in zip(function.args.args, node.args, strict=False))
                yield from ((function, each.arg or "", each.value) for each in node.keywords)


def _reached(starts: Iterable[ast.AST], edges: Mapping[_Vertex, list[_Vertex]]) -> set[ast.AST]:
    pending: list[_Vertex] = list(starts)
    found = set(pending)
    while pending:
        found.update(new := [each for each in edges.get(pending.pop(), ()) if each not in found])
        pending += new
    return {each for each in found if isinstance(each, ast.AST)}


def _receiver(call: ast.Call) -> list[ast.expr]:
    return [call.func.value] if isinstance(call.func, ast.Attribute) else []


def _written_by(call: ast.Call) -> list[ast.expr]:
    name = last_name(call.func)
    receiver = _receiver(call)
    named = [each.value for each in call.keywords if re.search("file|path|dir|where", each.arg or "")]
    if name == "open":
        modes = [*call.args[:2], *(each.value for each in call.keywords if each.arg == "mode")]
        mode = next((each for each in modes if re.fullmatch(r"[bt]?[wax][bt+]*", as_pattern(each))), None)
        return [*receiver, *named, *(each for each in call.args[:1] if each is not mode)] if mode else []
    if name in _WRITES_ITSELF and receiver and last_name(receiver[0]) != "os":
        return list(receiver)
    if name in _COPIES:
        return call.args[1:2]
    if name == "basicConfig" or (_WRITES_ARGUMENT.fullmatch(name) and name not in ("write", "writelines", "dumps")):
        return [*call.args, *named]
    return []


def _last_part(path: ast.AST) -> ast.AST | None:
    match path:
        case ast.BinOp(op=ast.Div(), right=name):
            return name
        case ast.Call(args=[*_, name]) if last_name(path.func) in _JOINS:
            return name
    return None


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _words(text: str) -> Iterator[str]:
    """Split a path, and the quoted paths in SQL, into names. A bare suffix stands for any name that has it."""
    for path in (text, *_QUOTED.findall(text)):
        for word in filter(None, path.split("/")):
            yield f"*{word}" if word.startswith((".", "_", "-")) and "." in word.rstrip(".") else word


def _matches(file: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(file.name, pattern) for pattern in patterns)


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if os.access(folder, os.R_OK) else []
