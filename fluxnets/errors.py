"""The one exception for a user's mistake, and help in wording its message."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or key, the cause and the fix."""


class Diverged(UserError):
    """A fit never reached a finite validation loss."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence proposing the choice nearest to `word`, or listing the choices when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = get_close_matches(word.lower(), by_lower, n=1)
    return f"Did you mean '{by_lower[near[0]]}'?" if near else f"Choose from: {listing(by_lower.values(), 30)}."


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names joined by commas, cut short after `most`."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
