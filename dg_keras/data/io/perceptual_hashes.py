"""Perceptual hashes, and finding the close ones among many without comparing all pairs.

A hash is ImageHash's `phash` with the mean colour. It survives saving anew, resizing, brightening
and mirroring, but not turning or heavy cropping: such copies need a group.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

SIDE = 64  # Of the thumbnail that is hashed.
NEAR, SAME = 56, 22
"""The bits, of 256, by which shots of one scene may differ; and copies of one image.

`NEAR` allows a shift of about 2% of the side.
Different objects on a plain background can come within `NEAR`, so only `SAME` holds for those.
"""
SIMILAR = 70
"""The bits by which shots that are shifted by about 4% may differ. It proves no copy."""
UNPROVEN = 256  # Added to the distance of a pair that is only similar.
_HASH = np.dtype([("bits", "<u8", 4), ("colour", "u1", 3), ("is_busy", "?")])
_FLAT, _BUSY = 1, 3  # Standard deviations of grey within a sixty-fourth of the picture.
_COLOUR_SHIFT_BUSY, _COLOUR_SHIFT_PLAIN = 32, 12
_FEWEST_SET_BITS = 120
_MIRROR = np.packbits(np.arange(256) % 2).view("<u8")  # Mirroring negates the odd frequencies.
_MIRRORED = 32
_ORDERS, _NEIGHBOURS = 24, 8


def perceptual_hash(thumbnail: Image.Image) -> bytes | None:
    """Hash an upright RGB picture of `SIDE` by `SIDE`. One with nothing to tell it by has none."""
    import imagehash

    grey = thumbnail.convert("L")
    contrasts = np.sort(np.asarray(grey).reshape(8, 8, 8, 8).std(axis=(1, 3)), axis=None)
    bits = imagehash.phash(grey, hash_size=16).hash
    # Half the bits are set, unless most frequencies are absent, as in a gradient or in stripes.
    if contrasts[-1] < _FLAT or bits.sum() < _FEWEST_SET_BITS:
        return None
    is_busy = bool(contrasts[len(contrasts) // 3] > _BUSY)
    return np.packbits(bits).tobytes() + thumbnail.reduce(SIDE).tobytes() + bytes([is_busy])


def as_array(hashes: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashes), _HASH)


def close_pairs(hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield, in batches that may repeat each other, the pairs of hashes that look alike.

    A batch holds each pair's two indices, and the bits in which they differ, plus `UNPROVEN` if
    they are only similar. A mirror image counts, since training usually makes those.

    The hashes are sorted under several orders of their bits, and each is compared with its next
    few (Charikar, 2002). Only the lowest frequencies are sorted on, since they change least.
    """
    count, bits = len(hashes), np.concatenate([hashes["bits"], hashes["bits"] ^ _MIRROR])
    lowest = np.unpackbits(bits.view(np.uint8)[:, :16:2], axis=1)
    by_value = np.lexsort(bits.T)  # So that the order of the images has no effect.
    for turn in range(_ORDERS):
        shuffled = lowest[:, (np.arange(64) * (14 * turn + 1) + 27 * turn) % 64]
        keys = np.ascontiguousarray(np.packbits(shuffled, axis=1)).view(">u8").ravel()
        order = by_value[np.argsort(keys[by_value], kind="stable")]
        in_order, found = bits[order], []
        # One find each bounds the work where a camera took thousands of like pictures.
        is_looking = np.ones(len(order), bool)
        for gap in range(1, _NEIGHBOURS + 1):
            apart = _set_bits(in_order[:-gap] ^ in_order[gap:])
            at = np.flatnonzero((apart <= SIMILAR) & is_looking[:-gap])
            is_looking[at] = apart[at] > NEAR
            at = at[np.minimum(order[at], order[at + gap]) < count]  # Two mirrors tell nothing new.
            ends = np.sort([order[at] % count, order[at + gap] % count], axis=0)
            found.append(ends[0] * count + ends[1])
        one, other = np.divmod(np.unique(np.concatenate(found)), count)
        apart = _set_bits(bits[one] ^ bits[other])
        mirrored = _set_bits(bits[one] ^ bits[other + count])
        apart = np.where(mirrored <= _MIRRORED, np.minimum(apart, mirrored), apart)
        shift = np.abs(hashes["colour"][one].astype(int) - hashes["colour"][other]).max(axis=1)
        similar = (one != other) & (apart <= SIMILAR) & (shift <= _COLOUR_SHIFT_BUSY)
        as_plain = (apart <= SAME) & (shift <= _COLOUR_SHIFT_PLAIN)
        alike = np.where(hashes["is_busy"][one] & hashes["is_busy"][other], apart <= NEAR, as_plain)
        yield one[similar], other[similar], np.where(alike, apart, apart + UNPROVEN)[similar]


def _set_bits(words: np.ndarray) -> np.ndarray:
    return sum(np.bitwise_count(words).T, start=np.zeros(len(words), np.int16))
