"""The exact, compressed difference between two arrays of one shape and type.

It works on the elements' bits, so no rounding enters, and NaN and -0.0 survive. At a small learning
rate few bfloat16 weights change in a step, and most of those move to a neighbouring value.
"""

from collections.abc import Sequence

import numpy as np
import zstandard

_BLOCK = 2**20
_GAP = np.dtype("<u4")


def share_changed(old: np.ndarray, new: np.ndarray) -> float:
    """Estimates, from a few thousand elements, the share of them that differ."""
    stride = old.size // 4096 | 1
    return float(np.mean(_bits(old)[::stride] != _bits(new)[::stride]))


def make_patches(old: np.ndarray, new: np.ndarray) -> list[bytes]:
    compressor = zstandard.ZstdCompressor(level=1)
    patches = []
    for before, after in zip(_blocks(old), _blocks(new), strict=True):
        changed = np.flatnonzero(before != after)
        gaps = np.diff(changed, prepend=0).astype(_GAP)
        planes = _to_planes(gaps) + _to_planes(after[changed] - before[changed])
        patches.append(compressor.compress(planes) if len(changed) else b"")
    return patches


def apply_patches(array: np.ndarray, patches: Sequence[bytes]) -> None:
    """Changes a contiguous array in place. Raises ValueError if a patch does not fit it."""
    decompressor = zstandard.ZstdDecompressor()
    width = _GAP.itemsize + array.itemsize
    for block, patch in zip(_blocks(array), patches, strict=True):
        if not patch:
            continue
        try:
            count, rest = divmod(zstandard.frame_content_size(patch), width)
            if rest or not 0 < count <= len(block):
                raise ValueError("a patch has the wrong size")
            planes = np.frombuffer(decompressor.decompress(patch), np.uint8).reshape(width, count)
            changed = np.cumsum(_from_planes(planes[: _GAP.itemsize], _GAP), dtype=np.int64)
            block[changed] += _from_planes(planes[_GAP.itemsize :], block.dtype)
        except (zstandard.ZstdError, IndexError) as error:
            raise ValueError(f"a patch is damaged ({error})") from error


def _bits(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(f"<u{array.itemsize}")


def _blocks(array: np.ndarray) -> list[np.ndarray]:
    return np.split(_bits(array), range(_BLOCK, array.size, _BLOCK))


def _to_planes(values: np.ndarray) -> bytes:
    """Regroups the values' bytes: all the first bytes, then all the second, and so on."""
    # The high bytes of small numbers are all alike, and compress to nothing when kept together.
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _from_planes(planes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.stack(list(planes), axis=1).view(dtype)[:, 0]
