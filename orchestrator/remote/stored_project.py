"""A project as a bundle in the store, with its settings, for a Prefect worker or a Ray job to load."""

import hashlib
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.record import Record
from sweepfleet.cache.store import MissingFileError, Store, is_url
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.capacity import Prices, node_types
from sweepfleet.orchestrator.capacity.cluster_file import summarise_cluster_file
from sweepfleet.orchestrator.cluster.runtime_secrets import with_secrets, without_secrets
from sweepfleet.orchestrator.fleet import bundle
from sweepfleet.orchestrator.fleet.project import Project, load_project
from sweepfleet.orchestrator.fleet.settings import Settings, overridden

FOLDER = "bundles"

# Hidden, so that no file of the project has these names.
_MANIFEST = ".bundle/project.json"
_NODE_TYPES = ".bundle/cluster.yaml"

_loading = threading.local()


class _Manifest(Record, frozen=True):
    reference: str
    import_paths: tuple[str, ...]
    settings: dict[str, Any]
    secret_variables: tuple[str, ...]


@dataclass(frozen=True)
class StoredProject:
    """`withheld` are the files, and `secret_variables` the names in `env_vars`, that were left out as secrets."""

    url: str
    files: int
    size: int
    withheld: tuple[str, ...]
    secret_variables: tuple[str, ...]


def store_project(spec: BatchSpec, settings: Settings) -> StoredProject:
    """Write the bundle, unless the store has it: its name is a digest of its bytes."""
    project, cluster = spec.project, settings.cluster
    reference, contents = project.reference, bundle.collect(project)
    _require_code(spec, contents)
    runtime_env, secret_variables = without_secrets(cluster.runtime_env)
    written = settings.model_dump(mode="json", exclude_defaults=True, exclude={"cluster": {"config"}})
    written["cluster"] = {**written.get("cluster", {}), "runtime_env": runtime_env}
    manifest = _Manifest(
        reference=reference,
        import_paths=tuple(path.relative_to(project.root).as_posix() for path in project.import_paths),
        settings=written,
        secret_variables=secret_variables,
    )
    files = {**contents.files, _MANIFEST: manifest.model_dump_json().encode()}
    if cluster.config:
        if cluster.address:
            # Otherwise a deployment would learn of a bad price only at night.
            Prices.of(cluster, node_types(cluster.config, live=False))
        files[_NODE_TYPES] = summarise_cluster_file(cluster.config)
    content = bundle.zipped(files)
    path = f"{FOLDER}/{_name_of(content)}"
    spec.store.initialise()
    if spec.store.read_bytes(path) != content:
        spec.store.replace(path, content)
    return StoredProject(
        spec.store.locate(path), len(contents.files), len(content), contents.withheld, secret_variables
    )


def store_for_the_head(spec: BatchSpec) -> str:
    """Write the bundle of a Ray job, and give its URL."""
    # Everything in a job inherits its runtime environment, so the bundle need not hold that.
    on_head = spec.settings.cluster.model_copy(update={"address": "auto", "runtime_env": {}})
    return store_project(spec, spec.settings.model_copy(update={"cluster": on_head})).url


@contextmanager
def stored_project(url: str, *, overrides: bool) -> Iterator[Project]:
    """Load a bundle, from a folder that lasts as long as the block. With `overrides`, SWEEPFLEET_ variables count."""
    with tempfile.TemporaryDirectory(prefix="sweepfleet-bundle-", ignore_cleanup_errors=True) as folder:
        root = Path(folder).resolve()
        bundle.unpack(_read(url), root)
        manifest = _Manifest.model_validate_json((root / _MANIFEST).read_bytes())
        cluster = dict(manifest.settings["cluster"])
        cluster["runtime_env"] = with_secrets(cluster["runtime_env"], manifest.secret_variables)
        if (root / _NODE_TYPES).exists():
            cluster["config"] = root / _NODE_TYPES
        written = {**manifest.settings, "cluster": cluster}
        settings = overridden(written, url) if overrides else Settings.model_validate(written)
        sys.path[:0] = [str(root / path) for path in manifest.import_paths]
        _loading.active = True
        try:
            project = load_project(root / manifest.reference, settings=settings, root=root)
        finally:
            _loading.active = False
        yield project


def refuse_while_loading() -> None:
    """A script that starts its batch as it is imported would start a second one wherever its bundle is loaded."""
    if getattr(_loading, "active", False):
        raise SweepfleetError('it starts a batch when it is imported. Put that under `if __name__ == "__main__":`.')


def _name_of(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.zip"


def _read(url: str) -> bytes:
    location, _, name = url.rpartition(f"/{FOLDER}/")
    store = Store(location, patience=30)
    if not store.check_format():
        fix = "Check its endpoint here." if is_url(location) else "Mount it there, or set `store` to an s3:// URL."
        raise MissingFileError(f"The store {location} cannot be seen from the machine that runs this flow. {fix}")
    content = store.read_bytes(f"{FOLDER}/{name}")
    if content is None or _name_of(content) != name:
        raise MissingFileError(f"The bundle {url} is missing or damaged. Run `sweepfleet deploy` again.")
    return content


def _require_code(spec: BatchSpec, contents: bundle.Contents) -> None:
    root = spec.project.root
    reached = [file.relative_to(root).as_posix() for file in spec.identity.sources if file.is_relative_to(root)]
    for name in (spec.project.reference.rpartition(":")[0], *sorted(reached)):
        if name in contents.withheld:
            raise SweepfleetError(
                f"The fleet needs {name}, which looks like a secret, and a bundle holds none. Read secrets from "
                f"the environment or, if it has none, add the line !{name} to {bundle.IGNORE_FILE}."
            )
        if name not in contents.files and "site-packages" not in name:
            raise SweepfleetError(
                f"The fleet needs {name}, which is hidden, or listed in .gitignore or {bundle.IGNORE_FILE}, and so "
                "is not in its bundle. Move it, or take it off that list."
            )
