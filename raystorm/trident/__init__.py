"""Trident: streams that are processed in transactions, with exactly-once state and live queries."""

from raystorm.operators.aggregators import (
    Aggregator,
    Combiner,
    Count,
    DistinctCount,
    Max,
    Mean,
    Min,
    Reducer,
    Sum,
)
from raystorm.operators.batch_spout import END, BatchSpout
from raystorm.operators.windows.keyed_calls import KeyedFunction, KeyState
from raystorm.operators.windows.kinds import Counted, Interval, Session, Sliding, Tumbling
from raystorm.state.custom import State
from raystorm.state.lookups import Lookup, SqlLookup, TableLookup
from raystorm.state.maps import BackingMap, SpaceMap
from raystorm.trident.streams import GroupedStream, StateHandle, Stream, TimedStream, WindowedStream
from raystorm.trident.topology import Topology

__all__ = [
    "END",
    "Aggregator",
    "BackingMap",
    "BatchSpout",
    "Combiner",
    "Count",
    "Counted",
    "DistinctCount",
    "GroupedStream",
    "Interval",
    "KeyState",
    "KeyedFunction",
    "Lookup",
    "Max",
    "Mean",
    "Min",
    "Reducer",
    "Session",
    "Sliding",
    "SpaceMap",
    "SqlLookup",
    "State",
    "StateHandle",
    "Stream",
    "Sum",
    "TableLookup",
    "TimedStream",
    "Topology",
    "Tumbling",
    "WindowedStream",
]
