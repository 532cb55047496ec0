"""Gets the user's code from the batch's process to a lane.

The file that defines the fleet travels by value, as a script does under stock Tune, so no node runs it again. What it
imports from the project is imported on the node: from the project's folder on this machine, or else from a bundle.
"""

import importlib.abc
import importlib.machinery
import inspect
import io
import os
import pickle
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import CodeType, ModuleType
from typing import Any

from ray import cloudpickle

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.fleet import bundle
from sweepfleet.orchestrator.fleet.origins import is_installed, is_own
from sweepfleet.orchestrator.fleet.project import Project

_registering = threading.Lock()
_lent: list[tuple[ModuleType, str]] = []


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
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        return {
            "PYTHONPATH": os.pathsep.join([*map(str, self.import_paths), *inherited]),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TUNE_ORIG_WORKING_DIR": str(self.root),
        }

    def install(self) -> None:
        sys.path[:0] = map(str, self.import_paths)
        sys.dont_write_bytecode = True
        sys.meta_path.insert(0, _AsTheyWere(self.sources))

    def load(self, payload: bytes, *, lend_classes: bool = False) -> Any:
        """Make a new copy of what `dump` was given.

        With `lend_classes`, plain pickle and torch.save find the classes of the fleet's file.
        """
        _forget_classes()
        unpickler = _Unpickler(payload, self.origin, self.origin if self.origin.is_dir() else self.root)
        value, classes = unpickler.load(), unpickler.load()
        for cls in classes if lend_classes else ():
            module = sys.modules.setdefault(cls.__module__, ModuleType(cls.__module__))
            if vars(module).setdefault(cls.__name__, cls) is cls:
                _lent.append((module, cls.__name__))
            # A trial's own actors have no such module, so Ray must go on sending the classes themselves.
            cloudpickle.register_pickle_by_value(module)
        return value


def _forget_classes() -> None:
    """cloudpickle would give the classes of the last copy again, with whatever a trial has set on them."""
    while _lent:
        module, name = _lent.pop()
        vars(module).pop(name, None)
    for library in ("ray.cloudpickle.cloudpickle", "cloudpickle.cloudpickle"):
        known = importlib.import_module(library)._DYNAMIC_CLASS_TRACKER_BY_ID
        for key in [key for key, cls in known.items() if is_own(cls)]:
            del known[key]


def dump(value: object, project: Project, what: str) -> bytes:
    module = project.module
    by_value = module is not None and module.__name__ != "__main__" and sys.modules.get(module.__name__) is module
    file = io.BytesIO()
    pickler: Any = _ProjectPickler(file, project)
    with _registering:
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickler.dump(value)
            pickler.dump(list(pickler.classes))
        except Exception as error:
            raise SweepfleetError(
                f"{what} cannot be sent to the cluster: {error}. Make such things (locks, connections, open files) "
                "inside the function that uses them, not at the top of the fleet's file."
            ) from None
        finally:
            if by_value:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class _ProjectPickler(cloudpickle.CloudPickler):
    def __init__(self, file: io.BytesIO, project: Project) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self._root, self._module = str(project.root), getattr(project.module, "__name__", None)
        self.classes: list[type] = []

    def persistent_id(self, value: Any) -> tuple[bool, bytes] | None:
        """Sets paths into the project apart, so that `Path(__file__).parent` leads to its files on any node."""
        if (type(value) is str or isinstance(value, Path)) and f"{value}{os.sep}".startswith(self._root + os.sep):
            return isinstance(value, Path), os.fsencode(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if inspect.isclass(value) and value.__module__ == self._module and value.__qualname__.isidentifier():
            self.classes.append(value)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, origin: PurePath, root: PurePath) -> None:
        super().__init__(io.BytesIO(payload))
        self._origin, self._root = str(origin), str(root)

    def persistent_load(self, pid: tuple[bool, bytes]) -> str | Path:
        is_path, text = pid
        moved = self._root + os.fsdecode(text).removeprefix(self._origin)
        return Path(moved) if is_path else moved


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
