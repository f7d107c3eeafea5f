"""The error for a user's mistake, and the wording that many such messages share."""

import difflib
from collections.abc import Callable, Iterable, Sequence

DIVERGED = "became NaN or infinite"
"""In the message of such a run, by which a sweep knows a bad trial from a broken one."""
_LISTED_NAMES = 8
Warn = Callable[[str], None]
"""Takes a warning that is to be kept, as for a page, besides being logged."""


class UserError(ValueError):
    """A mistake that the user can mend. Commands print its message alone and exit 2."""


class Diverged(UserError):
    """A loss, a weight or an output is not finite."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`: it suggests the nearest and lists all."""
    valid = sorted(choices)
    nearest = difflib.get_close_matches(name, valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(valid)}.")


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed_with_verb(names: Sequence[str]) -> str:
    """The first few names, and the verb that agrees with them."""
    more = f" and {len(names) - _LISTED_NAMES:,} more" if len(names) > _LISTED_NAMES else ""
    return f"{', '.join(names[:_LISTED_NAMES])}{more} {'is' if len(names) == 1 else 'are'}"
