"""A project: a fleet, the folder of code around it, and its settings."""

import importlib
import importlib.util
import os
import re
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.orchestrator.fleet.definition import Fleet, module_of
from sweepfleet.orchestrator.fleet.origins import is_installed
from sweepfleet.orchestrator.fleet.settings import Settings, find_settings, load_settings

Reference = str | os.PathLike[str]

_MODULE = re.compile(r"(?!.*\.py(:|$))(?P<module>\w+(\.\w+)*)(:(?P<name>[\w.-]+))?")

_loading = threading.RLock()
_loaded_modules: dict[str, ModuleType] = {}
_loaded_paths: list[str] = []


@dataclass(frozen=True)
class Project:
    fleet: Fleet
    module: ModuleType | None
    root: Path
    import_paths: tuple[Path, ...]
    settings: Settings

    @property
    def reference(self) -> str:
        """Where another process finds the fleet, as "file.py:name" relative to the root."""
        file = _file_of(self.module)
        names = [name for name, value in vars(self.module).items() if value is self.fleet] if file else []
        if not file or not names:
            raise SweepfleetError(
                f'The fleet "{self.fleet.name}" must be loaded on another machine, so it has to stand at the top '
                "level of a .py file in your project. Move it there."
            )
        return f"{file.relative_to(self.root).as_posix()}:{names[0]}"


def load_project(fleet: Fleet | Reference, *, settings: Settings | None = None, root: Path | None = None) -> Project:
    """Load "demand.py", "demand.py:name" or "shop.demand:name", or find the project around a Fleet."""
    with _loading:
        if isinstance(fleet, Fleet):
            module = sys.modules.get(module_of(fleet))
        elif isinstance(fleet, str | os.PathLike):
            file, name = _split(os.fspath(fleet))
            is_library = is_installed(file) and _MODULE.fullmatch(os.fspath(fleet))
            module = importlib.import_module(_name_of(file)) if is_library else _import(file, root or _root_of(file))
            fleet = _choose(module, file, name)
        else:
            raise SweepfleetError(f'A fleet is an sf.Fleet or a file such as "demand.py", not {fleet!r:.80}.')
        own_file = _file_of(module)
        root = root or _root_of(own_file or Path.cwd() / "notebook")
        paths = [path for entry in sys.path if (path := Path(entry).resolve()).is_relative_to(root)]
        return Project(
            fleet,
            module,
            root,
            import_paths=tuple(dict.fromkeys([*(path for path in paths if not is_installed(path)), root])),
            settings=settings or load_settings(own_file.parent if own_file else Path.cwd()),
        )


def user_traceback(error: BaseException) -> str:
    """Format an exception from the user's first frame on, without the frames that led to their code."""
    ours = {Path(__file__).resolve().parents[2] / name for name in ("cache", "orchestrator")}
    report = traceback.TracebackException.from_exception(error)
    for position, frame in enumerate(report.stack):
        file = Path(frame.filename).resolve()
        if not (frame.filename.startswith("<frozen") or is_installed(file) or not ours.isdisjoint(file.parents)):
            del report.stack[:position]
            break
    else:
        if isinstance(error, SyntaxError):
            report.stack.clear()
    return "".join(report.format())


def _split(reference: str) -> tuple[Path, str | None]:
    if (named := _MODULE.fullmatch(reference)) and (found := _find_module(named["module"])):
        return found.resolve(), named["name"]
    if named and named["name"]:
        raise SweepfleetError(
            f"There is no module {named['module']} in this folder, in its src/ or among the installed packages. "
            "Run the command in your project's folder, or give the fleet's file."
        )
    path, _, name = reference.rpartition(":") if ".py:" in reference else (reference, "", "")
    file = Path(path).expanduser()
    if not file.is_file() or file.suffix != ".py":
        hint = did_you_mean(file.name, (other.name for other in file.parent.glob("*.py")))
        raise SweepfleetError(f"There is no Python file {path}. Give the file that defines your fleet.{hint}")
    return file.resolve(), name or None


def _find_module(module: str) -> Path | None:
    """Find a module's file without running its package."""
    package, *parts = module.split(".")
    folders = [Path.cwd() / package, Path.cwd() / "src" / package]
    with suppress(ValueError):
        if spec := importlib.util.find_spec(package):
            folders += map(Path, spec.submodule_search_locations or [(spec.origin or package).removesuffix(".py")])
    stems = (folder.joinpath(*parts) for folder in folders)
    return next(
        (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.is_file()), None
    )


def module_names(file: Path) -> tuple[str, str]:
    """Give the name that a fleet's file is loaded under if its own is taken, and then its usual one."""
    name = _name_of(file)
    spare = name.removesuffix(file.stem) + "sweepfleet_" + "".join(filter(str.isalnum, file.stem))
    return spare, spare if name in sys.stdlib_module_names or not file.stem.isidentifier() else name


def _name_of(file: Path) -> str:
    return ".".join(file.relative_to(_package_root(file)).with_suffix("").parts).removesuffix(".__init__")


def _file_of(module: ModuleType | None) -> Path | None:
    name = getattr(module, "__file__", None)
    return file if name and (file := Path(name).resolve()).is_file() and not is_installed(file) else None


def _package_root(file: Path) -> Path:
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder


def _root_of(file: Path) -> Path:
    settings = find_settings(file.parent)
    candidates = (_package_root(file), (settings or file).parent, *_folders_with_src(file))
    return min(candidates, key=lambda folder: len(folder.parts))


def _folders_with_src(file: Path) -> list[Path]:
    """Give the nearest folder whose src/ has a package that the file imports, if the file is not in that src/."""
    text = file.read_text("utf-8", errors="replace") if file.is_file() else ""
    packages = set(re.findall(r"^\s*(?:from|import)\s+(\w+)", text, re.MULTILINE)) - {"sweepfleet"}
    folders = (folder for folder in file.parents if not file.is_relative_to(folder / "src"))
    return [folder for folder in folders if any((folder / "src" / name).is_dir() for name in packages)][:1]


def _import(file: Path, root: Path) -> ModuleType:
    # Two projects may both have a "model" module, and a file may have changed since it was last loaded.
    for name, earlier in _loaded_modules.items():
        if sys.modules.get(name) is earlier:
            del sys.modules[name]
    _loaded_modules.clear()
    sys.path[:] = [entry for entry in sys.path if not any(entry is ours for ours in _loaded_paths)]
    src = [root / "src"] if (root / "src").is_dir() and not (root / "src" / "__init__.py").exists() else []
    _loaded_paths[:] = map(str, dict.fromkeys((_package_root(file), root, *src)))
    sys.path[:0] = _loaded_paths
    importlib.invalidate_caches()

    spare_name, name = module_names(file)
    name = spare_name if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    before, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Cached bytecode is trusted by the file's size and second, so it would hide a quick edit.
    sys.dont_write_bytecode = True
    try:
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except SweepfleetError as error:
        raise SweepfleetError(f"{file.name}: {error}") from None
    except (Exception, SystemExit) as error:
        raise SweepfleetError(f"{file.name} cannot be loaded:\n{user_traceback(error).rstrip()}") from None
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        for added in set(sys.modules) - before:
            if _belongs(sys.modules[added], root) and not added.startswith("sweepfleet."):
                _loaded_modules[added] = sys.modules[added]
    return module


def _belongs(module: object, root: Path) -> bool:
    name = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(name, str) and name.startswith(f"{root}{os.sep}") and not is_installed(Path(name))


def _choose(module: ModuleType, file: Path, wanted: str | None) -> Fleet:
    fleets = {name: value for name, value in vars(module).items() if isinstance(value, Fleet)}
    if not fleets:
        raise SweepfleetError(f"There is no fleet in {file.name}. Define one at its top level: fleet = sf.Fleet(...).")
    if wanted is None and len(set(map(id, fleets.values()))) == 1:
        return next(iter(fleets.values()))
    choices = {fleet.name: fleet for fleet in fleets.values()} | fleets
    if wanted in choices:
        return choices[wanted]
    problem = f'no fleet "{wanted}"' if wanted else "several fleets"
    raise SweepfleetError(
        f"{file.name} has {problem}. Give one of: {', '.join(f'{file.name}:{name}' for name in fleets)}."
    )
