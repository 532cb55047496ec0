"""Rules for the source as a whole."""

import re
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "sweepfleet"
# rglob does not follow the links to the top-level folders.
FOLDERS = [SOURCE, *(path.resolve() for path in SOURCE.iterdir() if path.is_symlink())]
TEXTS = [file.read_text() for file in {file.resolve() for folder in FOLDERS for file in folder.rglob("*.py")}]


def test_no_two_classes_share_a_name():
    names = Counter(name for text in TEXTS for name in re.findall(r"^class _?(\w+)", text, re.M))

    assert "Fleet" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_only_tests_use_mock():
    assert not any("unittest" in text for text in TEXTS)
