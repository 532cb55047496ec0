"""Stands in for the fleet's file on a host, so that pickle finds its classes and functions by name.

The file is `__main__` under `python fleet.py`, and `fleet` under the command. A stored model may use either name.
"""

import importlib.util
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ray import cloudpickle


@dataclass(frozen=True)
class FleetFile:
    module_names: tuple[str, ...]
    """The first is the one that it has in the batch's process, and the last is the one by which it is imported."""
    path: Path | None
    """None if it cannot be imported: a notebook, or a script that would start its batch again."""
    top_level: frozenset[str]
    spares: Mapping[str, bytes]
    """Pickles of the classes and functions that this batch's functions do not name, though a model may."""


class FleetModule:
    """One for each process. `load_spare` unpickles one of the file's `spares`."""

    def __init__(self, file: FleetFile, load_spare: Callable[[bytes], Any]) -> None:
        self._file, self._load_spare = file, load_spare
        free = [name for name in file.module_names if name.endswith("main__") or name not in sys.modules]
        self._modules = {name: ModuleType(name) for name in free}
        # Ray's own script is still running in the `__main__` that is replaced.
        self._main = sys.modules["__main__"]
        self.clear()

    def clear(self) -> None:
        self._values: dict[str, Any] = {}
        self._imported: ModuleType | None = None
        for name, module in self._modules.items():
            vars(module).clear()
            vars(module).update(vars(ModuleType(name)), __getattr__=partial(self._attribute, name))
            sys.modules[name] = module
            # A trial's own actors have no such module, so Ray must go on sending the classes themselves.
            cloudpickle.register_pickle_by_value(module)

    def lend(self, values: Mapping[str, Any]) -> None:
        """If a module of the project has imported the file meanwhile, what it got keeps the names."""
        if self._imported is None:
            self._values.update(values)

    def _attribute(self, module: str, name: str) -> Any:
        file = self._file
        if file.path and module in (file.module_names[0], file.module_names[-1]):
            # A process that is spawned runs `__main__.__file__` again, and so has the functions that it is sent.
            if name == "__file__":
                return str(file.path)
            if name == "__path__" and file.path.stem == "__init__":
                return [str(file.path.parent)]
        if name == "__all__":
            return [each for each in file.top_level if not each.startswith("_")]
        if name in file.top_level and not (_is_for_cloudpickle() and not inspect.isclass(self._values.get(name))):
            if name not in self._values and name in file.spares and self._imported is None:
                self._values[name] = self._load_spare(file.spares[name])
            if name in self._values:
                return self._values[name]
            if file.path:
                return getattr(self._import(file.path), name)
        raise AttributeError(f"The fleet's file has no {name!r} at its top level that a host can use.", name=name)

    def _import(self, path: Path) -> ModuleType:
        if self._imported is None:
            spec = importlib.util.spec_from_file_location(self._file.module_names[-1], path)
            assert spec is not None
            self._imported = importlib.util.module_from_spec(spec)
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(self._imported))
        return self._imported


def _is_for_cloudpickle() -> bool:
    """It sends a function whole only if it cannot find it. By name, each of joblib's processes would run the file."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 5)
    return any(frame.f_code.co_name == "_lookup_module_and_qualname" for frame, _ in callers)


def with_own_functions(config: Any) -> Any:
    """A function in a config arrives as a copy, which pickle would refuse since another one has its name."""
    if type(config) is dict:
        return {key: with_own_functions(value) for key, value in config.items()}
    if type(config) in (list, tuple):
        return type(config)(map(with_own_functions, config))
    if inspect.isfunction(config):
        named = getattr(sys.modules.get(config.__module__), config.__qualname__, None)
        return named if getattr(named, "__code__", None) == config.__code__ else config
    return config
