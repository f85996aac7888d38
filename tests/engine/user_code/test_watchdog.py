"""The timing of calls, on a clock that the test moves."""

from raystorm.data.schema import Schema
from raystorm.engine.acking.lineage import UNTRACKED
from raystorm.engine.operator import Input
from raystorm.engine.user_code.watchdog import Watchdog, Watched


def test_each_row_has_its_own_time_and_is_reported_once():
    schema, now, index = Schema.of({"n": int}), 0, 0
    watchdog = Watchdog(lambda: now)
    watchdog.watched = Watched(
        Input(schema.rows_to_batch([7, 8]), schema, UNTRACKED).row, lambda: index
    )
    assert watchdog.overdue(10) is None
    now, index = 9, 1
    assert watchdog.overdue(10) is None
    now = 18
    assert watchdog.overdue(10) is None
    now = 19
    assert watchdog.overdue(10).batch["n"].to_pylist() == [8]
    assert watchdog.overdue(10) is None
