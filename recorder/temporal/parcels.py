"""Moves bytes that may be past Temporal's limit on a payload, as pieces that the server keeps."""

import asyncio
import os
import zlib
from hashlib import sha256

from flowtape._recorder.errors import FlowtapeError
from flowtape._recorder.temporal.messages import Parcel, Unreadable
from flowtape._recorder.temporal.server import Missing, Server

# Before compression. It also bounds what a stranger's parcel can make this process allocate.
MOST_BYTES = 256 * 2**20
# A server refuses 2 MB by default, and logs a warning from 512 KB.
_PIECE = 500_000
_INLINE = 128_000
# Compressing more than this would hold up heartbeats.
_QUICK = 2**18


class TooLarge(FlowtapeError):
    def __init__(self, size: int) -> None:
        super().__init__(f"{size / 2**20:,.0f} MB, and at most {MOST_BYTES >> 20} MB can travel")


async def send(server: Server, data: bytes, *, inline: int = _INLINE) -> Parcel:
    if len(data) > MOST_BYTES:
        raise TooLarge(len(data))
    packed = (
        zlib.compress(data, 1)
        if len(data) < _QUICK
        else await asyncio.to_thread(zlib.compress, data, 1)
    )
    if len(packed) <= inline:
        return Parcel(inline=packed)
    # New ids each time: a piece that is already there may be at the end of its retention.
    prefix, digests = os.urandom(8).hex(), []
    for start in range(0, len(packed), _PIECE):
        piece = packed[start : start + _PIECE]
        digests.append(sha256(piece).hexdigest())
        await server.put(_id(prefix, digests[-1]), piece)
    return Parcel(prefix=prefix, pieces=tuple(digests))


async def receive(server: Server, parcel: Parcel) -> bytes:
    inflater, data = zlib.decompressobj(), bytearray()

    def add(piece: bytes) -> None:
        try:
            data.extend(inflater.decompress(piece, MOST_BYTES + 1 - len(data)))
        except zlib.error:
            raise Unreadable("it is not compressed as expected") from None
        if len(data) > MOST_BYTES or inflater.unused_data:
            raise Unreadable("it is too large")

    add(parcel.inline)
    for digest in parcel.pieces:
        try:
            piece = await server.get(_id(parcel.prefix, digest))
        except Missing:
            raise Unreadable("the server no longer has a piece of it") from None
        if sha256(piece).hexdigest() != digest:
            raise Unreadable("a piece of it has been replaced")
        add(piece)
    if not inflater.eof:
        raise Unreadable("it is cut short")
    return bytes(data)


def _id(prefix: str, digest: str) -> str:
    return f"flowtape/data/{prefix}/{digest}"
