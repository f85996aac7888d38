"""Tells the line ends that end a CSV record from those inside a quoted cell.

Tidy quoting is checked on bitmaps, 64 characters to a word, since listing where each quote is would
take as long as parsing the file.
"""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from raystorm.connectors.files.lines import line_ends
from raystorm.data.batches import Indices, Mask

Bits = NDArray[np.uint64]


def record_ends(data: bytes, separators: str) -> Indices:
    """`data` starts with a record. A cell may start after any of `separators`."""
    ends = line_ends(data)
    if b'"' not in data:
        return ends
    units = np.frombuffer(data, np.uint8)
    edges = np.frombuffer(f'"\r\n{separators}'.encode(), np.uint8)
    quoting = _Quoting(units, edges)
    if quoting.opens_only_cells and not quoting.hides_a_line_end:
        return ends
    quotes: Indices = np.flatnonzero(units == edges[0])
    if not quoting.opens_only_cells:
        quotes = _openings_and_closings(quotes, units, edges)
    return ends[np.searchsorted(quotes, ends) & 1 == 0]


def is_well_quoted(data: bytes, separator: str) -> bool:
    """Whether each quote opens a cell, closes it, or is doubled. Arrow lets others pass."""
    if b'"' not in data:
        return True
    octets, edges = (np.frombuffer(text, np.uint8) for text in (data, f'"\r\n{separator}'.encode()))
    quoting = _Quoting(octets, edges)
    return quoting.opens_only_cells and quoting.closes_only_cells


class _Quoting:
    """Takes quotes to open and close in turn. `edges` are the quote, CR, LF and separators."""

    def __init__(self, units: Indices, edges: Indices) -> None:
        self._quotes, cr, lf, *separators = (_bits(units == edge) for edge in edges)
        self._line_ends = cr | lf
        self._edges = reduce(np.bitwise_or, separators, self._quotes | self._line_ends)
        self._edges[-1] |= np.uint64(1 << len(units) % 64)  # the end of the data
        self._inside = _running_parity(self._quotes)

    @property
    def hides_a_line_end(self) -> bool:
        return bool((self._inside & self._line_ends).any())

    @property
    def opens_only_cells(self) -> bool:
        follows_edge = self._edges << 1
        follows_edge[1:] |= self._edges[:-1] >> 63
        follows_edge[0] |= 1
        return not (self._quotes & self._inside & ~follows_edge).any()

    @property
    def closes_only_cells(self) -> bool:
        precedes_edge = self._edges >> 1
        precedes_edge[:-1] |= self._edges[1:] << 63
        is_left_open = self._inside[-1] >> 63
        return not (is_left_open or (self._quotes & ~self._inside & ~precedes_edge).any())


def _bits(mask: Mask) -> Bits:
    """With at least one spare bit at the end."""
    words = np.zeros(len(mask) // 64 + 1, "<u8")
    packed = np.packbits(mask, bitorder="little")
    words.view(np.uint8)[: len(packed)] = packed
    return words


def _running_parity(bits: Bits) -> Bits:
    """Set wherever an odd number of bits are set up to and including that place."""
    parity = bits.copy()
    for distance in 1, 2, 4, 8, 16, 32:
        parity ^= parity << distance
    parity[1:] ^= np.negative(np.bitwise_xor.accumulate(parity[:-1] >> 63))
    return parity


def _is_edge(units: Indices, places: Indices, edges: Indices) -> Mask:
    # At either end of the data, clipping makes a quote its own neighbour.
    found = units.take(places, mode="clip")
    return reduce(np.logical_or, (found == edge for edge in edges))


def _openings_and_closings(quotes: Indices, units: Indices, edges: Indices) -> Indices:
    """Leave out those in the middle of a bare cell, as in `5" disk`.

    An even run of quotes changes nothing. An odd one closes an open cell. Otherwise it opens one if
    it follows an edge, and is text if it does not. So after one that follows no edge, none is open.
    """
    firsts = np.flatnonzero(np.append(True, np.diff(quotes) > 1))
    odd_runs = quotes[firsts[np.diff(firsts, append=len(quotes)) & 1 == 1]]
    numbers = np.arange(len(odd_runs))
    last_closed = np.maximum.accumulate(np.where(_is_edge(units, odd_runs - 1, edges), -1, numbers))
    is_open = (numbers - last_closed) & 1
    return odd_runs[np.flatnonzero(np.diff(is_open, prepend=0))]
