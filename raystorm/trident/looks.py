"""The methods that show a stream or a state before the topology is run."""

import math
import os
from abc import ABC, abstractmethod
from typing import Any

import pyarrow as pa

from raystorm.data.schema import Schema
from raystorm.errors import DefinitionError
from raystorm.space.space import Space
from raystorm.trident.builder import Output

SpaceLike = Space | str | os.PathLike[str] | None


class Viewable(ABC):
    """A look runs just the steps that it needs, in this process, from the start of their input.

    It writes to no sink or state and moves no reader on. `space` is where its sources' streams are.
    """

    def head(self, count: int = 10, *, space: SpaceLike = None, wait_s: float = 0.5) -> Any:
        """The first rows, as a list that shows as a table. An endless source gets `wait_s`."""
        from raystorm.looking.preview import Preview

        if type(count) is not int or count < 0:
            raise DefinitionError(f"head takes a number of rows, not {count!r}")
        return Preview(*self._look(count, space, wait_s))

    def to_polars(self, *, space: SpaceLike = None) -> Any:
        """All rows, as a Polars frame. The input must end."""
        from raystorm.looking.preview import to_polars

        return to_polars(*self._look(math.inf, space, math.inf))

    def to_pandas(self, *, space: SpaceLike = None) -> Any:
        """All rows, as a pandas frame. The input must end."""
        from raystorm.looking.preview import to_pandas

        return to_pandas(*self._look(math.inf, space, math.inf))

    @abstractmethod
    def _viewed(self) -> tuple[Output, bool]:
        """The stream to run, and whether to show the state that it comes from."""

    def _look(self, count: float, space: SpaceLike, wait_s: float) -> tuple[Schema, pa.Table]:
        # Not at the top, or every task would load the simulation.
        from raystorm.looking import running

        viewed, is_state = self._viewed()
        stream = viewed.topology.read_only(viewed, None if space is None else Space(space))
        if not (endless := stream.topology.endless_sources):
            wait_s = math.inf
        elif wait_s == math.inf == count:
            raise DefinitionError(
                f"source {endless[0]!r} never ends, so no frame can hold all of its rows; call "
                "head(1000) first, or give the source follow=False"
            )
        if is_state:
            table = running.state_of(stream.topology, stream.label, wait_s)
            return stream.schema, table.slice(0, min(count, len(table)))
        whole = stream.topology.for_whole_input(stream)
        return stream.schema, running.rows_of(whole, stream.label, count, wait_s)
