"""The bundle: a project's code and small configuration files, as a zip that goes to other machines."""

import io
import itertools
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import pathspec

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import format_size
from sweepfleet.orchestrator.fleet.identity import identify
from sweepfleet.orchestrator.fleet.project import Project
from sweepfleet.orchestrator.fleet.settings import SETTINGS_FILE

MAX_BUNDLE_BYTES = 20_000_000
IGNORE_FILE = ".sweepfleetignore"

_CODE = {".py", ".sql"}
_CONFIGURATION = {".cfg", ".ini", ".j2", ".json", ".toml", ".txt", ".yaml", ".yml"}
_NOT_PROJECT_FOLDERS = {"__pycache__", "node_modules", "site-packages", "ray_results", "mlruns", "wandb"}
_SECRET_NAME = re.compile(r"secret|credential|password|token(?!iz)|connections|profiles|api.?key|\.env", re.IGNORECASE)
_SECRET_CODE_NAME = re.compile(r"(secret|credential|password)s?\.\w+", re.IGNORECASE)
_PRIVATE_KEY = re.compile(rb"BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\n)+[A-Za-z0-9+/]")
_SECRET_CONTENT = re.compile(
    rb"PRIVATE KEY|://[^/\s:@]+:[^/\s@]+@|(password|passwd|pwd|passphrase|secret|token|api.?key|access.?key)['\"]?\s*[:=]",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Contents:
    """Files by their paths in the project. `withheld` names those that were left out since they look like secrets."""

    files: Mapping[str, bytes]
    withheld: tuple[str, ...]


def collect(project: Project) -> Contents:
    asked_for = dict(_candidates(project, _files_read(project)))
    _check_size(project.root, {file: file.stat().st_size for file in asked_for})
    files, withheld = {}, []
    for file in sorted(asked_for):
        name, content = file.relative_to(project.root).as_posix(), file.read_bytes()
        if asked_for[file] or not _looks_secret(file, content):
            files[name] = content
        else:
            withheld.append(name)
    return Contents(files, tuple(withheld))


def pack(project: Project) -> bytes:
    return zipped(collect(project).files)


def zipped(files: Mapping[str, bytes]) -> bytes:
    """The same files give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], compress_type=zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def unpack(bundle: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        archive.extractall(folder)
        # A batch that runs from this folder bundles it again for its lanes, and must choose the same files.
        patterns = (re.sub(r"([][*?\\ ])", r"\\\1", name) for name in archive.namelist())
        (folder / IGNORE_FILE).write_text("".join(f"!/{pattern}\n" for pattern in patterns), encoding="utf-8")


def _check_size(root: Path, sizes: Mapping[Path, int]) -> None:
    if sum(sizes.values()) > MAX_BUNDLE_BYTES:
        largest = sorted(sizes, key=lambda file: -sizes[file])[:5]
        listed = ", ".join(f"{file.relative_to(root)} ({format_size(sizes[file])})" for file in largest)
        raise SweepfleetError(
            f"The code in {root} comes to {format_size(sum(sizes.values()))}, and a bundle may hold "
            f"{format_size(MAX_BUNDLE_BYTES)}. The largest files are {listed}. "
            f"List what trials do not need in {IGNORE_FILE}."
        )


def _looks_secret(file: Path, content: bytes) -> bool:
    if file.suffix in _CODE:
        return bool(_SECRET_CODE_NAME.fullmatch(file.name) or _PRIVATE_KEY.search(content))
    return bool(_SECRET_NAME.search(file.name) or _SECRET_CONTENT.search(content))


def _files_read(project: Project) -> set[Path]:
    """Give the small files that the fleet's code reads. A large one is left to a shared disk, or to a "!" line."""
    identity = identify(project.fleet, {}, project.root, project.import_paths)
    files = {project.root / name for names in identity.files.values() for name in names}
    sizes = sorted((file.stat().st_size, file) for file in files)
    totals = itertools.accumulate(size for size, _ in sizes)
    return {file for (_, file), total in zip(sizes, totals, strict=True) if total <= MAX_BUNDLE_BYTES // 2}


def _candidates(project: Project, read: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Give each file that may go, and whether a "!" line in the ignore file asks for it."""
    root, settings = project.root, project.settings
    own, ignored = _patterns(root / IGNORE_FILE), _patterns(root / ".gitignore", root / IGNORE_FILE)

    def wanted(path: Path, suffix: str = "") -> bool:
        return not path.name.startswith(".") and not ignored.match_file(path.relative_to(root).as_posix() + suffix)

    visited = set()
    for parent, folders, names in os.walk(root, followlinks=True):
        folder = Path(parent)
        is_environment = folder != root and ("pyvenv.cfg" in names or "conda-meta" in folders)
        if is_environment or folder == Path(settings.store) or folder.resolve() in visited:
            folders.clear()
            continue
        visited.add(folder.resolve())
        folders[:] = sorted(name for name in folders if name not in _NOT_PROJECT_FOLDERS and wanted(folder / name, "/"))
        among_data = "data" in folder.relative_to(root).parts or (
            settings.source.files not in (None, root) and folder.is_relative_to(str(settings.source.files))
        )
        for file in (folder / name for name in names if name != SETTINGS_FILE):
            asked_for = own.check_file(file.relative_to(root).as_posix()).include is False
            usual = file in read or file.suffix in _CODE or (file.suffix in _CONFIGURATION and not among_data)
            if (usual or asked_for) and wanted(file) and file.is_file():
                yield file, asked_for


def _patterns(*lists: Path) -> pathspec.GitIgnoreSpec:
    texts = (file.read_text("utf-8-sig", errors="replace") for file in lists if file.is_file())
    return pathspec.GitIgnoreSpec.from_lines(line for text in texts for line in text.splitlines())
