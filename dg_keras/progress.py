"""Progress bars that also read well in a log file."""

import math
import sys
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LOGGED = 10


def progress_bar(title: str, unit: str, items: Any = None, **options: Any) -> tqdm:
    """Make a progress bar. A nested one vanishes at its end, and a log gets no cursor codes."""
    if not sys.stderr.isatty():
        options |= {"position": 0, "mininterval": SECONDS_BETWEEN_LOGGED}
    return tqdm(items, title, unit=unit, leave=None, maxinterval=math.inf, **options)
