"""Gets the user's code from the batch's process to a lane.

The file that defines the fleet travels by value, as a script does under stock Tune, so no node runs it again. What it
imports from the project is imported on the node: from the project's folder on this machine, or else from a bundle.
"""

import importlib.abc
import importlib.machinery
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.fleet import bundle
from sweepfleet.orchestrator.fleet.origins import is_installed, is_own
from sweepfleet.orchestrator.fleet.project import Project, module_names
from sweepfleet.orchestrator.lanes.fleet_module import FleetFile, FleetModule
from sweepfleet.orchestrator.lanes.patches import CodeNames

_MAX_SPARE_BYTES = 10**6

_registering = threading.Lock()


@dataclass(frozen=True)
class Code:
    """The project's importable files: a bundle, or the text that some of them had when the batch began."""

    root: Path
    import_paths: tuple[Path, ...]
    bundle: bytes | None
    sources: Mapping[Path, bytes]

    @classmethod
    def of(cls, project: Project, sources: Mapping[Path, bytes], *, same_machine: bool) -> "Code":
        if not same_machine:
            return cls(project.root, project.import_paths, bundle.pack(project), {})
        added = (path for entry in sys.path if not is_installed(path := Path(entry).resolve()) and path.is_dir())
        return cls(project.root, tuple(dict.fromkeys((*project.import_paths, *added))), None, sources)

    def deliver(self, folder: Path) -> "Delivered":
        """Put the files on this node."""
        if self.bundle is None:
            return Delivered(self.root, self.root, self.import_paths, self.sources)
        bundle.unpack(self.bundle, folder)
        paths = tuple(folder / path.relative_to(self.root) for path in self.import_paths)
        return Delivered(self.root, folder, paths, {file.resolve(): file.read_bytes() for file in folder.rglob("*.py")})


@dataclass(frozen=True)
class Delivered:
    origin: Path
    root: Path
    import_paths: tuple[Path, ...]
    sources: Mapping[Path, bytes]

    def environment(self) -> dict[str, str]:
        """Lets a trial's own actors and Train workers import the project too."""
        return {
            "PYTHONPATH": python_path(self.import_paths),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TUNE_ORIG_WORKING_DIR": str(self.root),
        }

    def install(self) -> None:
        sys.path[:0] = map(str, self.import_paths)
        sys.dont_write_bytecode = True
        sys.meta_path.insert(0, _AsTheyWere(self.sources))

    def load(self, payload: bytes) -> Any:
        """Make a copy of what `dump` was given."""
        return self._unpickle(self._unpickle(payload)[1])[0]

    def loader(self, payload: bytes) -> tuple[Callable[[], AbstractContextManager[Any]], CodeNames]:
        """For a host: each `with` gives a new copy, and within it pickle finds the copy's classes and functions."""
        file, content, names = self._unpickle(payload)
        module = FleetModule(file, self._unpickle)

        @contextmanager
        def loaded() -> Iterator[Any]:
            try:
                value, named = self._unpickle(content)
                module.lend(named)
                yield value
            finally:
                module.clear()
                _forget_classes()

        return loaded, names

    def _unpickle(self, content: bytes) -> Any:
        return _Unpickler(content, self.origin, self.origin if self.origin.is_dir() else self.root).load()


def python_path(import_paths: Sequence[Path]) -> str:
    return os.pathsep.join(filter(None, [*map(str, import_paths), os.environ.get("PYTHONPATH")]))


def _forget_classes() -> None:
    """cloudpickle would give the classes of the last copy again, with whatever a trial has set on them."""
    for library in ("ray.cloudpickle.cloudpickle", "cloudpickle.cloudpickle"):
        known = importlib.import_module(library)._DYNAMIC_CLASS_TRACKER_BY_ID
        for key in [key for key, cls in known.items() if is_own(cls)]:
            del known[key]


def dump(value: object, project: Project, what: str) -> bytes:
    """Pickle a value, with the classes and functions of the fleet's file, which a model or a process pool may name."""
    module = project.module or ModuleType("__main__")
    top_level = {name: each for name, each in vars(module).items() if name[:2] != "__" and not _has_no_module(each)}
    own = {name: each for name, each in top_level.items() if _is_code(each) and each.__module__ == module.__name__}
    _, reached = _dump(value, project, what)
    named = {name: each for name, each in own.items() if id(each) in reached}
    spares = {}
    for name in own.keys() - named.keys():
        with suppress(SweepfleetError):
            if len(spare := _dump(own[name], project, name, by_name=named)[0]) <= _MAX_SPARE_BYTES:
                spares[name] = spare
    path = Path(file).resolve() if (file := vars(module).get("__file__")) and Path(file).is_file() else None
    names = (module.__name__, "__main__", "__mp_main__", *(module_names(path) if path else ()))
    if path and module.__name__ == "__main__" and b"__main__" not in path.read_bytes():
        path = None
    fleet_file = FleetFile(names, path, frozenset(top_level), spares)
    code_names = CodeNames.of(list(reached.values()), project.import_paths)
    return _dump((fleet_file, _dump((value, named), project, what)[0], code_names), project, what)[0]


def _has_no_module(value: Any) -> bool:
    """Pickle names such a function, as SciPy's are, after the first module that has it, which may be the fleet's."""
    return type(value).__name__ == "ufunc" and not hasattr(value, "__module__")


def _is_code(value: object) -> bool:
    return type(value) is FunctionType or issubclass(type(value), type)


def _dump(value: object, project: Project, what: str, by_name: Iterable[str] = ()) -> tuple[bytes, dict[int, Any]]:
    """Give the pickle, and the objects in it by their ids."""
    module = project.module
    by_value = module is not None and module.__name__ != "__main__" and sys.modules.get(module.__name__) is module
    file = io.BytesIO()
    pickler: Any = _ProjectPickler(file, project.root, {id(getattr(module, name)): name for name in by_name})
    with _registering:
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickler.dump(value)
        except Exception as error:
            raise SweepfleetError(
                f"{what} cannot be sent to the cluster: {error}. Make such things (locks, connections, open files) "
                "inside the function that uses them, not at the top of the fleet's file."
            ) from None
        finally:
            if by_value:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue(), {key: each for key, (_, each) in pickler.memo.copy().items()}


class _ProjectPickler(cloudpickle.CloudPickler):
    def __init__(self, file: io.BytesIO, root: Path, names: Mapping[int, str]) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self._root, self._names = str(root), names

    def persistent_id(self, value: Any) -> tuple[str, bytes] | None:
        """Sets paths into the project apart, so that `Path(__file__).parent` leads to its files on any node."""
        if (type(value) is str or isinstance(value, Path)) and f"{value}{os.sep}".startswith(self._root + os.sep):
            return "path" if isinstance(value, Path) else "text", os.fsencode(value)
        return ("name", os.fsencode(self._names[id(value)])) if id(value) in self._names else None

    def reducer_override(self, value: Any) -> Any:
        if _has_no_module(value) and (name := getattr(value, "__name__", None)):
            for module in list(sys.modules.values()):
                if getattr(module, "__dict__", {}).get(name) is value and not is_own(module):
                    return getattr, (module, name)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, origin: PurePath, root: PurePath) -> None:
        super().__init__(io.BytesIO(payload))
        self._origin, self._root = str(origin), str(root)

    def persistent_load(self, pid: tuple[str, bytes]) -> Any:
        kind, text = pid[0], os.fsdecode(pid[1])
        if kind == "name":
            return getattr(sys.modules["__main__"], text)
        moved = self._root + text.removeprefix(self._origin)
        return Path(moved) if kind == "path" else moved


class _AsTheyWere(importlib.abc.MetaPathFinder):
    """Imports project files as the batch read them, so that editing one meanwhile changes no trial."""

    def __init__(self, sources: Mapping[Path, bytes]) -> None:
        self._sources = sources
        self._compiled: dict[Path, CodeType] = {}
        self._names = {file.parent.name if file.stem == "__init__" else file.stem for file in sources}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = fullname.rpartition(".")[2] in self._names and importlib.machinery.PathFinder.find_spec(fullname, path)
        if not spec or not spec.origin or (file := Path(spec.origin).resolve()) not in self._sources:
            return None
        if file not in self._compiled:
            self._compiled[file] = compile(self._sources[file], spec.origin, "exec", dont_inherit=True)
        code = self._compiled[file]

        class Loader(importlib.machinery.SourceFileLoader):
            def get_code(self, fullname: str) -> CodeType:
                return code

        spec.loader = Loader(fullname, spec.origin)
        return spec
