"""Lets each task on a warm host start as it would in a new process."""

import importlib.abc
import importlib.machinery
import itertools
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar

from sweepfleet.base.importing import lasting_imports
from sweepfleet.base.overrides import attributes_set
from sweepfleet.orchestrator.fleet.origins import is_installed, is_own
from sweepfleet.orchestrator.lanes.leftovers import Leftovers
from sweepfleet.orchestrator.lanes.patches import CodeNames
from sweepfleet.orchestrator.lanes.process_settings import ProcessSettings, reset_libraries

Loaded = TypeVar("Loaded")


class FreshStart(Generic[Loaded]):
    """`load` unpickles the user's code, and `code` is a copy of it that no task has used.

    Libraries stay imported, which is what makes a host warm. The user's own modules are imported again for each task.
    """

    def __init__(
        self,
        load: Callable[[], AbstractContextManager[Loaded]],
        names: CodeNames,
        warm_up: Callable[[], None] = lambda: None,
    ) -> None:
        self._load, self._copy, self._ours = load, ExitStack(), set(sys.modules)
        with lasting_imports():
            self.code = self._copy.enter_context(load())
            warm_up()
        self._settings, self._leftovers = ProcessSettings(names), Leftovers()
        self._temporary = tempfile.gettempdir()
        sys.meta_path.insert(0, _LibraryImports(self._keeping_changes))

    def renew(self) -> bool:
        """Undo the last task. Returns False if that cannot be done, and the process must be replaced."""
        del self.code
        self._copy.close()
        self._forget_modules()
        if not (self._leftovers.end() and self._settings.restore()):
            return False
        modules = len(sys.modules)
        try:
            reset_libraries()
            self.code = self._copy.enter_context(self._load())
        except (Exception, SystemExit):
            # Some modules cannot be imported twice, such as one that registers an operator with torch.
            return False
        # The settings already hold what the modules did the first time, such as adding a handler to a logger.
        return len(sys.modules) == modules or self._settings.restore()

    def _forget_modules(self) -> None:
        new = {name: sys.modules[name] for name in self._new_modules()}
        own = {name for name, module in new.items() if is_own(module) and _can_be_imported_again(module)}
        self._ours |= new.keys() - own
        for name in own:
            del sys.modules[name]

    def _new_modules(self) -> set[str]:
        """New names are the last in sys.modules. Going through its thousands would take milliseconds."""
        *newest, older = itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - len(self._ours)) + 1)
        if older in self._ours and self._ours.isdisjoint(newest):
            return set(newest)
        # A task has removed or moved a module.
        self._ours &= sys.modules.keys()
        return sys.modules.keys() - self._ours

    @contextmanager
    def _keeping_changes(self) -> Iterator[None]:
        # A library may remember the temporary folder, and a task's own is removed when it ends.
        with (
            attributes_set(tempfile, tempdir=self._temporary),
            self._settings.keeping_changes(),
            self._leftovers.keeping_new(),
        ):
            yield


def _can_be_imported_again(module: ModuleType) -> bool:
    """A compiled module cannot, nor one that was made in memory. A folder without __init__.py has only a path."""
    file = vars(module).get("__file__")
    return file.endswith(".py") if file else "__path__" in vars(module)


class _LibraryImports(importlib.abc.MetaPathFinder, threading.local):
    """Runs the import of an installed package, with all that it imports in turn, inside `around`."""

    is_importing = False

    def __init__(self, around: Callable[[], AbstractContextManager[None]]) -> None:
        self._around = around

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if self.is_importing or fullname.partition(".")[0] in sys.stdlib_module_names:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(fullname, path, target) for each in finders)), None)
        if (
            spec
            and spec.origin
            and type(spec.loader) is importlib.machinery.SourceFileLoader
            and is_installed(Path(spec.origin))
        ):
            finder = self

            class WatchedLoader(importlib.machinery.SourceFileLoader):
                def exec_module(self, module: ModuleType) -> None:
                    with attributes_set(finder, is_importing=True), finder._around():
                        super().exec_module(module)

            spec.loader = WatchedLoader(fullname, spec.origin)
        return spec
