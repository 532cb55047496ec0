"""The errors that are the user's to mend, and the exit statuses."""

import difflib
from collections.abc import Iterable

SUBSET_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


class SweepfleetError(Exception):
    """Something that the user can mend. The message names the cause and the fix."""


class Skip(Exception):
    """Raise this in `prepare`, with the reason, to leave a subset without a new model and without failing it."""


class CancelledError(Exception):
    """The batch was told to stop while this work was under way."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Offer the nearest known word as a sentence with a leading space, or nothing if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f' Did you mean "{by_folded[nearest[0]]}"?' if nearest else ""
