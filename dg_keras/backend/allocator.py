"""How much freed memory glibc keeps. What it gives back costs a fault a page to take again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
HEAP_BYTES = 64 << 20  # The size of each heap that a thread allocates from.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_keepers: list[None] = []


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Let each step or image reuse the last one's memory, and give that back at the end.

    Without it, a step of `detection_frozen` takes 1.2 times as long, and a photo 1.08 times.
    """
    _keepers.append(None)
    _set_limits(most_free=1 << 30, padding=HEAP_BYTES)
    try:
        yield
    finally:
        _keepers.pop()
        if _GLIBC and not _keepers:
            _set_limits(most_free=HEAP_BYTES, padding=128 << 10)  # As glibc's own end up.
            _GLIBC.malloc_trim(0)


def _set_limits(most_free: int, padding: int) -> None:
    if _GLIBC:
        _GLIBC.mallopt(M_MMAP_THRESHOLD, HEAP_BYTES // 2)
        _GLIBC.mallopt(M_TRIM_THRESHOLD, most_free)
        _GLIBC.mallopt(M_TOP_PAD, padding)
