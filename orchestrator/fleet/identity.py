"""What makes two sweeps the same. docs/cache.md states the rules."""

import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.fleet.definition import Fleet, module_of
from sweepfleet.orchestrator.fleet.fingerprint import Fingerprinter
from sweepfleet.orchestrator.fleet.outside import outside_parts
from sweepfleet.orchestrator.fleet.param_reads import ParamReads, param_reads
from sweepfleet.orchestrator.fleet.side_effects import SideEffects
from sweepfleet.orchestrator.fleet.syntax import Sources

_SETTINGS = ("metric", "mode", "search", "scheduler", "stop")


@dataclass(frozen=True)
class Identity:
    """The digests of all that decides a fleet's results, apart from the rows.

    Each file that the code reads is a part too, named by its path. `files` gives those names by who reads them.
    """

    parts: Mapping[str, str]
    sources: Mapping[Path, bytes]
    files: Mapping[str, Sequence[str]]
    reads: ParamReads
    outside: Sequence[str]
    """The parts that are environment variables and libraries."""

    @property
    def code(self) -> str:
        return key_of(self.parts["prepare"], self.parts["train"], *self._files_of("prepare"), *self._files_of("train"))

    def parts_for(self, snapshot: str) -> dict[str, str]:
        return {"rows": snapshot, **self.parts}

    def prepared_key(self, subset: str, snapshot: str) -> str:
        # `prepare` can read data.subset, so two subsets with the same rows may not share its value.
        return key_of(subset, snapshot, self.parts["prepare"], *self._files_of("prepare"))

    def _files_of(self, reader: str) -> list[tuple[str, str]]:
        return [(name, self.parts[name]) for name in (*self.files.get(reader, ()), *self.outside)]


def identify(fleet: Fleet, space: Mapping[str, Any], root: Path, import_paths: Sequence[Path]) -> Identity:
    """`space` is the description of the fleet's search space."""
    sources, new_reader = _readers(fleet, root, import_paths)
    readers = {name: new_reader() for name in ("prepare", "train")}
    code = {name: reader.entry_point(getattr(fleet, name)) for name, reader in readers.items()}
    space_code = readers["train"].beyond_labels(fleet.space)
    described = {
        # A version means something only within its fleet.
        **(code if fleet.version is None else dict.fromkeys(code, (fleet.name, str(fleet.version)))),
        "space": [space, space_code] if space_code and fleet.version is None else space,
        **{name: readers["train"].value(getattr(fleet, name)) for name in _SETTINGS},
        "seed": fleet.seed,
        "workers_per_trial": fleet.resources.workers_per_trial,
    }
    parts = {name: key_of(part) for name, part in described.items()}

    written = set().union(*(reader.file_names.written for reader in readers.values()))
    files: dict[str, list[str]] = {name: [] for name in readers}
    for name, reader in readers.items() if fleet.version is None else ():
        for file in sorted(reader.file_names.find(root, written) - sources.texts.keys()):
            path = (file.relative_to(root) if file.is_relative_to(root) else file).as_posix()
            # Every other part is named by one word.
            files[name].append(path := path if "." in path or "/" in path else f"./{path}")
            parts[path] = parts.get(path) or _digest(file)
    outside = outside_parts(sources) if fleet.version is None else {}
    sourceless = [code for reader in readers.values() for code in reader.sourceless]
    reads = param_reads(fleet.prepare, fleet.train, sources, sourceless)
    return Identity(parts | outside, sources.texts, files, reads, tuple(outside))


def model_users(fleet: Fleet, root: Path, import_paths: Sequence[Path]) -> dict[str, str]:
    """Give the digests of the code of those functions that must suit a model. They are no part of a sweep's key."""
    _, new_reader = _readers(fleet, root, import_paths)
    return {
        name: key_of(new_reader().entry_point(function))
        for name in ("predict", "evaluate")
        if (function := getattr(fleet, name))
    }


def fleet_digest(fleet: Fleet, root: Path, import_paths: Sequence[Path]) -> str:
    """Give a digest of every argument that bears on the fleet's forecasts, with the code of its functions."""
    reader = _readers(fleet, root, import_paths)[1]()
    # The space is part of a sweep's identity, in a form that two processes agree on.
    names = [each.name for each in fields(fleet) if each.name not in ("space", "actuals", "callbacks", "resources")]
    values = {name: getattr(fleet, name) for name in names}
    return key_of(
        {name: (reader.entry_point if callable(each) else reader.value)(each) for name, each in values.items()}
    )


def libraries_of(functions: Sequence[Any], root: Path, import_paths: Sequence[Path]) -> list[str]:
    """Give the full names of what the functions import from libraries, such as "sklearn.linear_model.Ridge"."""
    sources, new_reader = _readers(None, root, import_paths)
    new_reader().value(functions)
    return sorted(set(sources.libraries().values()))


def _readers(
    fleet: Fleet | None, root: Path, import_paths: Sequence[Path]
) -> tuple[Sources, Callable[[], Fingerprinter]]:
    """Give the project's sources, and a way to make fingerprinters that share them."""
    sources = Sources(import_paths)
    side_effects = SideEffects(sources, sys.modules.get(module_of(fleet)) if fleet else None)
    return sources, lambda: Fingerprinter(root, sources, side_effects)


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]
