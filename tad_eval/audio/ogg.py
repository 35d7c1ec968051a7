"""Validates the pages of an Ogg file and splits it into its chained links. FFmpeg silently skips corrupt pages."""

import struct
import zlib
from collections.abc import Iterator

CAPTURE_PATTERN = b"OggS\0"
# After the capture pattern: flags, granule position (skipped), serial number, sequence number, CRC, segment count.
_PAGE_HEADER = struct.Struct("<5xB8xII4sB")
_CRC_START, _CRC_END = 22, 26
_BEGINNING_OF_STREAM = 2
_END_OF_STREAM = 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class TruncatedStreamError(Exception):
    """The file ends before the last page of a logical stream."""


class CorruptPageError(Exception):
    """A page fails its CRC, or a page's sequence number shows that an earlier page is missing."""


def split_links(content: bytes) -> Iterator[bytes]:
    """Yield each link of a chained file. A link ends when all of its logical streams have ended."""
    link_start = page_end = 0
    next_sequence_numbers: dict[int, int] = {}
    while (page_start := content.find(CAPTURE_PATTERN, page_end)) >= 0:
        if (table_start := page_start + _PAGE_HEADER.size) > len(content):
            raise TruncatedStreamError
        flags, serial_number, sequence_number, crc, segment_count = _PAGE_HEADER.unpack_from(content, page_start)
        page_end = table_start + segment_count + sum(content[table_start : table_start + segment_count])
        if page_end > len(content):
            raise TruncatedStreamError
        if not next_sequence_numbers:
            link_start = page_start
        if flags & _BEGINNING_OF_STREAM:
            next_sequence_numbers.setdefault(serial_number, sequence_number)
        is_in_sequence = next_sequence_numbers.get(serial_number) == sequence_number
        if not is_in_sequence or _compute_crc(content[page_start:page_end]) != crc:
            raise CorruptPageError
        next_sequence_numbers[serial_number] += 1
        if flags & _END_OF_STREAM:
            del next_sequence_numbers[serial_number]
        if not next_sequence_numbers:
            yield content[link_start:page_end]
    if next_sequence_numbers:
        raise TruncatedStreamError


def _compute_crc(page: bytes) -> bytes:
    """Ogg uses zlib's polynomial with the opposite bit order, and without the initial and final inversion."""
    reversed_page = (page[:_CRC_START] + bytes(4) + page[_CRC_END:]).translate(_REVERSED_BITS)
    return (zlib.crc32(reversed_page, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4, "big").translate(_REVERSED_BITS)
