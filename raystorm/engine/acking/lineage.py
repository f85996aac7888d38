"""Which tuple trees each row of a batch belongs to.

A spout's batch is a *root*, and each id in it is a *tree*. A tree's number packs, from the top:
the emitting task's slot, a count of its roots, a flag for a last try, and the row. So the trees of
a root are a `range`, which costs nothing to send.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from raystorm.data.batches import Indices

#: Tree numbers, in any order and perhaps repeated.
Trees = range | npt.NDArray[np.int64]

_ROW_BITS = 18
_COUNT_BITS = 30
MAX_ROOT_ROWS = 1 << _ROW_BITS
SLOTS = 1 << 14
NO_TREES = range(0)


def root_number(slot: int, count: int, *, last_try: bool) -> int:
    return (slot << _COUNT_BITS | count % (1 << _COUNT_BITS)) << 1 | last_try


def slot_of(root: int) -> int:
    return root >> (_COUNT_BITS + 1)


def is_last_try(trees: Trees) -> bool:
    return bool((as_numbers(trees) & MAX_ROOT_ROWS).any())


def as_numbers(trees: Trees) -> npt.NDArray[np.int64]:
    if isinstance(trees, range):
        return np.arange(trees.start, trees.stop, dtype=np.int64)
    return trees


def by_root(trees: Trees) -> Iterator[tuple[int, Indices]]:
    """Each root among the trees, with its distinct rows."""
    numbers = as_numbers(trees)
    if (numbers[1:] <= numbers[:-1]).any():
        numbers = np.unique(numbers)
    roots = numbers >> _ROW_BITS
    for part in np.split(numbers, np.flatnonzero(roots[1:] != roots[:-1]) + 1):
        if len(part):
            yield int(part[0]) >> _ROW_BITS, part & (MAX_ROOT_ROWS - 1)


def union(parts: Sequence[Trees]) -> Trees:
    parts = [part for part in parts if len(part)]
    if len(parts) <= 1:
        return parts[0] if parts else NO_TREES
    return np.concatenate(list(map(as_numbers, parts)))


@dataclass(frozen=True, slots=True)
class Lineage:
    #: For each row its tree or, if negative, `~k` for the trees in `sets[k]`. A single int stands
    #: for every row.
    codes: Trees | int
    sets: tuple[Trees, ...]
    #: The roots that cannot complete before this batch does. It may name more than the rows need.
    roots: frozenset[int]
    #: A spout is close to waiting for these trees, so acks should not be held back.
    urgent: bool

    @classmethod
    def of_root(cls, root: int, rows: int | None, *, urgent: bool) -> "Lineage":
        """One tree for each of `rows`, or one for the whole batch."""
        first = root << _ROW_BITS
        codes = first if rows is None else range(first, first + rows)
        return cls(codes, (), frozenset({root}), urgent)

    @property
    def has_last_try(self) -> bool:
        return any(root & 1 for root in self.roots)

    def take(self, rows: Indices | slice) -> "Lineage":
        codes = self.codes
        if isinstance(codes, int):
            return self
        if isinstance(codes, range) and not isinstance(rows, slice):
            return Lineage(rows.astype(np.int64) + codes.start, self.sets, self.roots, self.urgent)
        return Lineage(codes[rows], self.sets, self.roots, self.urgent)

    def trees(self) -> Trees:
        """The trees of all rows together."""
        codes = self.codes
        if isinstance(codes, int):
            return range(codes, codes + 1) if codes >= 0 else self.sets[~codes]
        if isinstance(codes, range) or not len(codes):
            return codes
        # Rows of one tree are mostly neighbours, so this removes repeats without a sort.
        codes = codes[np.append(True, codes[1:] != codes[:-1])]
        if not self.sets:
            return codes
        shared = np.unique(~codes[codes < 0]).tolist()
        return union([codes[codes >= 0], *(self.sets[k] for k in shared)])

    def trees_of(self, row: int) -> Trees:
        code = self.codes if isinstance(self.codes, int) else int(self.codes[row])
        return range(code, code + 1) if code >= 0 else self.sets[~code]

    def whole(self) -> "Lineage":
        """For output that derives from all of these rows."""
        if isinstance(self.codes, int):
            return self
        return Lineage(~0, (self.trees(),), self.roots, self.urgent)

    @staticmethod
    def concat(parts: Sequence[tuple["Lineage", int]]) -> "Lineage":
        """Join the lineages of batches with these numbers of rows."""
        sets: list[Trees] = []
        columns = []
        for part, rows in parts:
            codes = part.codes
            column = np.full(rows, codes, np.int64) if isinstance(codes, int) else as_numbers(codes)
            if part.sets and sets:
                column = np.where(column < 0, column - len(sets), column)
            columns.append(column)
            sets += part.sets
        roots = frozenset().union(*(part.roots for part, _ in parts))
        urgent = any(part.urgent for part, _ in parts)
        return Lineage(np.concatenate(columns), tuple(sets), roots, urgent)

    @staticmethod
    def of_anchors(rows: Sequence[Sequence[tuple["Lineage", Trees]]]) -> "Lineage":
        """One row for each list of anchors, given as a held input's lineage and the row's trees."""
        sets: list[Trees] = []
        codes = []
        inputs: dict[int, Lineage] = {}
        for anchors in rows:
            for lineage, _ in anchors:
                inputs[id(lineage)] = lineage
            trees = anchors[0][1] if len(anchors) == 1 else union([trees for _, trees in anchors])
            if len(trees) == 1:
                codes.append(trees[0])
                continue
            if not sets or sets[-1] is not trees:
                sets.append(trees)
            codes.append(~(len(sets) - 1))
        roots = frozenset().union(*(lineage.roots for lineage in inputs.values()))
        urgent = any(lineage.urgent for lineage in inputs.values())
        return Lineage(np.array(codes, np.int64), tuple(sets), roots, urgent)


#: The lineage of rows that belong to no tree.
UNTRACKED = Lineage(~0, (NO_TREES,), frozenset(), urgent=False)
