"""Copies many subsets' models into one folder, each into a folder that is named after its subset."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.results.results import Winner

_THREADS = 8
_LONGEST_NAME = 120


def download_all(winners: Sequence[Winner], folder: Path) -> list[Path]:
    subsets = [Subset(each.subset) for each in winners]
    names = [quote(each.label, safe="=,")[:_LONGEST_NAME] for each in subsets]
    # Some file systems take "A" and "a" for one name.
    uses = Counter(name.lower() for name in names)
    names = [
        name if uses[name.lower()] == 1 else f"{name}-{each.id[:8]}" for name, each in zip(names, subsets, strict=True)
    ]
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(Winner.download, winners, (folder / name for name in names)))
