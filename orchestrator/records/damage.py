"""What readers say of a record that they cannot read, before they go on without it."""

from sweepfleet.cache.store import DamagedRecordError, Store

_FIXES = {
    "current": "The subset's history stands in for it, and running the subset mends it.",
    "fleet.json": "The next full batch writes it again.",
    "history": "What it held is left out. Restore it from a backup.",
    "sweeps": "Restore it from a backup, or run its subset with --force.",
}


def lost(store: Store, path: str) -> DamagedRecordError:
    """The error for a record that must be there, and is missing or cannot be parsed."""
    return DamagedRecordError(f"{store.locate(path)} is damaged or missing.", path)


def damage_warning(store: Store, error: DamagedRecordError) -> str:
    kind = error.path.split("/")[2] if error.path.startswith("fleets/") else ""
    fix = _FIXES.get(kind, "Restore it from a backup, or remove it.")
    return f"{store.locate(error.path)} is damaged or missing. {fix}"
