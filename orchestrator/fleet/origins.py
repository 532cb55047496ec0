"""Tells the project's code from a library's, and finds what a function holds."""

import csv
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


@cache
def is_installed(file: Path) -> bool:
    """Tell a library's file or folder from a project's, by the metadata that its installer left."""
    if file.is_relative_to(_STANDARD_LIBRARY):
        return True
    return any(map(_is_site, (file, *file.parents))) or any(file in _installed_in(folder) for folder in file.parents)


@cache
def _is_site(folder: Path) -> bool:
    """All that lies in an environment's own folder is installed, though a system's packages list no files."""
    return folder.name in ("site-packages", "dist-packages") and any(folder.glob("*.*-info"))


@cache
def _installed_in(folder: Path) -> frozenset[Path]:
    """Give the files and folders that `pip install --target` has put here. The project's may lie among them."""
    names = os.listdir(folder) if folder.is_dir() and os.access(folder, os.R_OK) else []  # noqa: PTH208
    files = {Path(file) for name in names if name.endswith(".dist-info") for file in recorded_files(folder / name)}
    return frozenset(folder / each for each in files | {parent for file in files for parent in file.parents[:-1]})


def recorded_files(metadata: Path) -> dict[str, str]:
    """Give the files of an installed package with their checksums. Bytecode has none."""
    record = metadata / "RECORD"
    lines = record.read_text("utf-8", errors="replace").splitlines() if record.is_file() else []
    return {row[0]: row[1] for row in csv.reader(lines) if len(row) > 1}


def library_of(thing: object) -> str | None:
    """Name the installed package that a module, a function or a class comes from."""
    module = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package if package in sys.stdlib_module_names or is_installed(Path(file)) else None


def is_code(value: object) -> bool:
    return inspect.isfunction(value) or inspect.isclass(value)


def is_own(thing: Any) -> bool:
    """Say whether a module, a function or a class is the user's."""
    if inspect.isfunction(thing):
        # A library's wrapper takes the name and the module of the function that it wraps, but not its globals.
        package, file = thing.__globals__.get("__name__"), thing.__globals__.get("__file__")
    elif inspect.isclass(thing):
        package, file = thing.__module__, getattr(sys.modules.get(thing.__module__), "__file__", None)
    elif inspect.ismodule(thing):
        package, file = thing.__name__, vars(thing).get("__file__") or next(iter(vars(thing).get("__path__", ())), "")
    else:
        return False
    return _is_own(str(package), file)


@cache
def _is_own(module: str, file: str | None) -> bool:
    package = module.partition(".")[0]
    if package == "sweepfleet":
        return False
    if file:
        return not is_installed(Path(file))
    return package == "__main__" or not (package in sys.modules and library_of(sys.modules[package]))


def file_of(thing: Any) -> Path | None:
    if inspect.isfunction(thing):
        name = thing.__code__.co_filename
    else:
        name = getattr(thing if inspect.ismodule(thing) else sys.modules.get(thing.__module__), "__file__", None) or ""
    return Path(name).resolve() if name.endswith(".py") and Path(name).is_file() else None


def cells_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def globals_of(function: types.FunctionType, names: Iterable[str]) -> dict[str, Any]:
    return {name: function.__globals__[name] for name in names if name in function.__globals__}
