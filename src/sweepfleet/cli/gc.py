"""`sweepfleet gc`."""

from collections import Counter
from typing import Annotated

from cyclopts import Parameter

from sweepfleet.base.units import counted, format_size, parse_duration
from sweepfleet.cli.common import Json, Output, StoreOption, records_of, warn


def gc(
    fleet: Annotated[str | None, Parameter(help="A fleet's file or name, only to find its store.")] = None,
    /,
    *,
    store: StoreOption = None,
    older_than: Annotated[str, Parameter(help="Also free the snapshots of queries not run for this long.")] = "7d",
    dry_run: Annotated[bool, Parameter(help="Say what would be freed, and remove nothing.")] = False,
    json: Json = False,
) -> None:
    """Free old snapshots, orphans and the models beyond `keep`, in the whole store. Safe beside a running batch."""
    from sweepfleet.orchestrator.journal.garbage import find_garbage, migrate, remove
    from sweepfleet.orchestrator.results.results import open_store

    seconds = parse_duration(older_than, "--older-than")
    opened = records_of(fleet, store).store if fleet else open_store(store)
    if not dry_run:
        migrate(opened)
    found = find_garbage(opened, older_than=seconds)
    garbage = found.garbage if dry_run else remove(opened, found)
    warn(found.warnings)
    files, sizes = Counter(each.kind for each in garbage), Counter[str]()
    for each in garbage:
        sizes[each.kind] += each.file.size
    for kind, count in files.items():
        print(f"{kind}: {counted(count, 'file')}, {format_size(sizes[kind])}")
    print(f"{'Would free' if dry_run else 'Freed'} {format_size(sizes.total())} in {opened.url}.")
    listed = [{"kind": each.kind, "path": each.file.path, "bytes": each.file.size} for each in garbage]
    freed = {"bytes": sizes.total(), "files": listed}
    Output.json({"store": opened.url, "dry_run": dry_run, **freed, "warnings": found.warnings})
