"""Compressing bfloat16 so that any reader of Blosc gets float32, at the speed of compressing 16 bits.

After a bit shuffle, Blosc compresses a stream for each byte of a value. As float32, a bfloat16 is two zero
bytes and then its own two. So its frame is that of the 16 bits, with two streams of zeros put in front.
"""

import struct
from functools import cache

import numpy as np
from numcodecs import Blosc

HEADER = struct.Struct("<BBBBIIII")
"""Two versions, flags, the size of a value; the sizes of the data, a block and the frame; the first block's start."""
COPIED, NOT_SPLIT = 0x02, 0x10
ONE_BLOCK = Blosc(cname="lz4", clevel=1, shuffle=Blosc.BITSHUFFLE, blocksize=2**18)


def compress_as_float32(bits: np.ndarray) -> bytes | None:
    """None where Blosc does not make one block of two streams, as for very few values or for noise."""
    zeros, frame = _zero_streams(bits.size), ONE_BLOCK.encode(bits)
    if zeros is None or not _is_two_streams(frame, bits.size):
        return None
    version, codec_version, flags, *_ = HEADER.unpack_from(frame)
    size = 4 * bits.size
    header = HEADER.pack(version, codec_version, flags, 4, size, size, len(frame) + len(zeros), HEADER.size)
    return b"".join([header, zeros, memoryview(frame)[HEADER.size :]])


@cache
def _zero_streams(count: int) -> bytes | None:
    frame = ONE_BLOCK.encode(np.zeros(count, np.uint16))
    return frame[HEADER.size :] if _is_two_streams(frame, count) else None


def _is_two_streams(frame: bytes, count: int) -> bool:
    if count % 8 or len(frame) < HEADER.size:  # bits are shuffled only in whole bytes
        return False
    version, _, flags, _, size, block, _, _ = HEADER.unpack_from(frame)
    return version == 2 and block == size and not flags & (COPIED | NOT_SPLIT)
