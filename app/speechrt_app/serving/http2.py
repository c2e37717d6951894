"""As much of HTTP/2 (RFC 9113) and of its header compression (RFC 7541) as the relay needs."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

PREFACE_BYTES = 24
DATA, HEADERS, RESET, CONTINUATION = 0, 1, 3, 9
END_STREAM, END_HEADERS, _PADDED, _PRIORITY = 0x01, 0x04, 0x08, 0x20
_FRAME_HEAD_BYTES, _PRIORITY_BYTES = 9, 5
_FIRST_DYNAMIC_INDEX = 62
#: Triton's table of recent headers has this size, and an entry takes at least 32 bytes of it.
_TABLE_BYTES = 4096
_MAX_VARINT_BYTES = 10


class Frame(NamedTuple):
    """One frame, which `bytes` turns back into its form on the wire."""

    kind: int
    flags: int
    stream: int
    payload: bytes

    def __bytes__(self) -> bytes:
        head = len(self.payload).to_bytes(3, "big") + bytes([self.kind, self.flags]) + self.stream.to_bytes(4, "big")
        return head + self.payload

    @property
    def content(self) -> bytes:
        """The data or the part of a header block that the frame carries, without padding and priority."""
        start, end = 0, len(self.payload)
        if self.kind in (DATA, HEADERS) and self.flags & _PADDED and self.payload:
            start, end = 1, end - self.payload[0]
        if self.kind == HEADERS and self.flags & _PRIORITY:
            start += _PRIORITY_BYTES
        return self.payload[start:end]

    @property
    def leaves_headers_open(self) -> bool:
        """True if only the rest of this frame's header block may follow it."""
        return self.kind in (HEADERS, CONTINUATION) and not self.flags & END_HEADERS


class FrameReader:
    """Cuts one direction of a connection into frames."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def read(self, data: bytes) -> Iterator[Frame]:
        """Yields the frames that `data` completes."""
        unread = self._unread
        unread += data
        while len(unread) >= (end := _FRAME_HEAD_BYTES + int.from_bytes(unread[:3], "big")):
            stream = int.from_bytes(unread[5:9], "big") & (2**31 - 1)
            frame = Frame(unread[3], unread[4], stream, bytes(memoryview(unread)[_FRAME_HEAD_BYTES:end]))
            del unread[:end]
            yield frame


class HeaderReader:
    """Reads the values in one connection's header blocks. It leaves a value in Huffman code if it was sent so."""

    def __init__(self) -> None:
        #: The newest entry is first. None needs evicting, since a sender never names an entry that it has evicted.
        self._table: deque[bytes] = deque(maxlen=_TABLE_BYTES // 32)

    def values(self, block: bytes) -> list[bytes]:
        """Returns the values that are not from the static table. A malformed block raises `IndexError`."""
        values, at = [], 0
        while at < len(block):
            first = block[at]
            if first & 0x80:  # The field is an entry of a table.
                index, at = _integer(block, at, 7)
                if index >= _FIRST_DYNAMIC_INDEX:
                    values.append(self._table[index - _FIRST_DYNAMIC_INDEX])
            elif first & 0xE0 == 0x20:  # The table changes its size.
                _, at = _integer(block, at, 5)
            else:
                joins_table = first & 0x40
                name_index, at = _integer(block, at, 6 if joins_table else 4)
                if not name_index:
                    _, at = _string(block, at)
                value, at = _string(block, at)
                values.append(value)
                if joins_table:
                    self._table.appendleft(value[:_TABLE_BYTES])
        return values


def header_block(fields: Mapping[str, str]) -> bytes:
    """Encodes fields as literals, which leave the receiver's table as it is. No text may be over 126 bytes."""
    return b"".join(
        bytes([0, len(name), *name.encode(), len(value), *value.encode()]) for name, value in fields.items()
    )


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the integer at `at`, in the base-128 form that Protocol Buffers use too, and the offset after it."""
    value = 0
    for count, byte in enumerate(data[at : at + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if not byte & 0x80:
            return value, at + count + 1
    raise IndexError("an integer does not end")


def _integer(block: bytes, at: int, prefix_bits: int) -> tuple[int, int]:
    full = (1 << prefix_bits) - 1
    if (value := block[at] & full) < full:
        return value, at + 1
    rest, at = varint(block, at + 1)
    return full + rest, at


def _string(block: bytes, at: int) -> tuple[bytes, int]:
    length, at = _integer(block, at, 7)
    return block[at : at + length], at + length
