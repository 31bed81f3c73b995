"""Digests of batches, for noticing that two readers of the same data saw different rows."""

import zlib
from collections.abc import Iterable

import numpy as np

from ..core.types import Leaf, RaggedRows


def leaf_fingerprint(leaf: Leaf) -> int:
    """A checksum of a leaf's shape and bytes, the same in every process and release."""
    values, shape = (
        (leaf.values, leaf.shapes) if isinstance(leaf, RaggedRows) else (leaf, leaf.shape)
    )
    checksum = zlib.crc32(np.asarray(shape, "<i8").tobytes())
    if values.dtype == object:
        for text in values.flat:
            checksum = zlib.crc32(text, zlib.crc32(len(text).to_bytes(8, "little"), checksum))
        return checksum
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, checksum)


def fingerprint(leaves: Iterable[Leaf]) -> str:
    return "".join(f"{leaf_fingerprint(leaf):08x}" for leaf in leaves)
