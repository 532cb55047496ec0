"""What readers say of a record that they cannot read, before they go on without it."""

from sweepfleet.cache.store import DamagedRecordError, Store


def lost(store: Store, path: str) -> DamagedRecordError:
    """The error for a record that must be there, and is missing or cannot be parsed."""
    return DamagedRecordError(f"{store.locate(path)} is damaged or missing.", path)


def damage_warning(store: Store, error: DamagedRecordError) -> str:
    is_of_a_sweep = error.path.split("/")[2:3] == ["sweeps"]
    fix = "run its subset with --force" if is_of_a_sweep else "remove it"
    return f"{store.locate(error.path)} is damaged or missing. Restore it from a backup, or {fix}."
