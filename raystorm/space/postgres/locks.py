"""Advisory locks: named ones, and those that put writes in order.

A named lock is held by a transaction that stays open, since a pooler keeps a session for one client
only that long. It has no id and no snapshot, so it does not hold back VACUUM.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from raystorm.space.postgres.connection import Connection, Database, is_open, lock_id
from raystorm.space.records import Change, Guard

# Settings are picked from `pg_settings`, because `transaction_timeout` is new in PostgreSQL 17.
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL tcp_keepalives_idle = 15;
    SET LOCAL tcp_keepalives_interval = 5;
    SET LOCAL tcp_keepalives_count = 3;
    SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')
"""


class Holder:
    def __init__(self, db: Connection) -> None:
        self._db = db
        self._fileno = db.fileno()
        self.close = db.close

    def fileno(self) -> int:
        return self._fileno

    def is_alive(self) -> bool:
        return is_open(self._db)


def take(database: Database, name: str) -> Holder | None:
    with database.explaining(), ExitStack() as undo:
        db = database.connect()
        undo.callback(db.close)
        db.execute(_BEGIN)
        # A statement with parameters would keep its snapshot until the next one.
        [(is_ours,)] = db.execute(f"SELECT pg_try_advisory_xact_lock({lock_id('named', name)})")
        if not is_ours:
            db.rollback()
            return None
        undo.pop_all()
        return Holder(db)


def wait_for_turn(db: Connection, changes: Sequence[Change], guard: Guard | None) -> None:
    """Lock each bucket, log and table of a write. All take them in one order, so none deadlocks."""
    modes = {} if guard is None else {lock_id("bucket", guard.bucket): "_shared"}
    for kind in ("bucket", "log", "table"):
        for name in {getattr(change, kind) for change in changes if hasattr(change, kind)}:
            modes[lock_id(kind, name)] = ""
    for number, mode in sorted(modes.items()):
        db.execute(f"SELECT pg_advisory_xact_lock{mode}(%s)", [number])
