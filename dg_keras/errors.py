"""The error for a user's mistake, and the wording that many such messages share."""

import difflib
from collections.abc import Callable, Iterable, Sequence

DIVERGED = "became NaN or infinite"
"""The words in a diverged run's message, by which a sweep tells a bad trial from a broken one."""
_LISTED_NAMES = 8
_LISTED_CHOICES = 24
Warn = Callable[[str], None]
"""A function that logs a warning, and also keeps it, as for a page."""


class UserError(ValueError):
    """A mistake that the user can mend. Commands print its message alone and exit 2.

    Example:
        >>> import dg_keras as dg
        >>> try:
        ...     dg.Config(steps=0)
        ... except dg.UserError as error:
        ...     print(error)
        steps cannot be 0: Input should be greater than 0.
    """


class Diverged(UserError):
    """A loss, a weight or an output is not finite."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """Make the error for a name that is not among `choices`, which are listed if they are few."""
    valid = sorted(choices)
    are_few = len(valid) <= _LISTED_CHOICES
    nearest = difflib.get_close_matches(name, valid, n=1 if are_few else 3)
    message = f"Unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {' or '.join(map(repr, nearest))}?"
    if are_few:
        message += f" Choose from: {', '.join(valid)}."
    elif not nearest:
        message += f" There are {len(valid):,}, such as {', '.join(valid[:_LISTED_NAMES])}."
    return UserError(message)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed_with_verb(names: Sequence[str]) -> str:
    """List the first few names, followed by "is" or "are"."""
    more = f" and {len(names) - _LISTED_NAMES:,} more" if len(names) > _LISTED_NAMES else ""
    return f"{', '.join(names[:_LISTED_NAMES])}{more} {'is' if len(names) == 1 else 'are'}"
