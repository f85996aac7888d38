"""A logged watermark is used again only if all that came before it is the same."""

from types import SimpleNamespace

import pytest

from raystorm.engine.transactions.coordinator import Roles, Transactions
from raystorm.engine.transactions.log import Recovered
from raystorm.engine.transactions.protocol import PartitionTime, Range, Sealed, Times, Transaction
from raystorm.engine.transactions.shared_watermark import SourceTiming
from raystorm.engine.transactions.watermarks import EventClock, Timing
from raystorm.topology.graph import TaskId

READER = TaskId("in", 0)


def attempt(log, wall_time, newest_rows):
    """Seal a transaction for each time given, or an empty one for None, and commit nothing."""
    graph = SimpleNamespace(
        tasks=[READER],
        started_at=0.0,
        tasks_of=lambda _: [READER],
        inputs_of=lambda _: {},
        collected={},
        settings=SimpleNamespace(max_pending=3),
    )
    transactions = Transactions(
        SimpleNamespace(now=lambda: 0.0, wall_time=lambda: wall_time, patience=0),
        graph,
        SimpleNamespace(add=lambda *_: None),
        Roles({"in": "in"}, {}, frozenset({"in"}), frozenset(), reentries=frozenset()),
        SimpleNamespace(
            begin_attempt=lambda: Recovered(1, b"", 0, {}, list(log.values())),
            record=log.__setitem__,
        ),
        Timing((EventClock({"in": SourceTiming(0, 1)}, ()),), frozenset()),
    )
    transactions.set_active(True)
    transactions.resume({})
    transactions.poll()
    for txid, newest in enumerate(newest_rows, 1):
        current, ranges = Transaction(txid, 1), {}
        if newest:
            ranges = {"in": {"p": Range(newest, 1)}}
            time = PartitionTime(newest, newest, place=("p", 0))
            transactions.on_message(READER, Times(current, "in", {"p": time}))
        transactions._in_flight[-1].sealed_at = 0.0
        transactions.on_message(READER, Sealed(current, ranges, behind=False))
        transactions.poll()
    return log[len(newest_rows)].snapshot.watermark_of("in")


@pytest.mark.parametrize("later", [200.0, 100.0, 50.0], ids=["later", "same", "clock set back"])
def test_a_shorter_replay_outdates_later_watermarks_through_another_crash(later):
    log = {}
    assert attempt(log, 100.0, [5, 9]) == 9
    first = dict(log)
    assert attempt(log, later, [5, 9]) == 9
    assert log == first
    attempt(log, later, [None])
    # The row at 5 now comes second, and the one at 9 is still to be read.
    assert attempt(log, later, [None, 5]) == 5
