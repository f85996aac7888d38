"""Connections to a space's database: how they are set up, shared and fail.

Behind a pooler, each transaction may run in another session, which other applications use too. So
every setting and lock belongs to a transaction, and none to a session.
"""

import hashlib
import os
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from select import POLLIN, poll
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from raystorm.passwords import with_password_escaped, without_password
from raystorm.space.backend import FORMAT, check_format
from raystorm.space.errors import SpaceError, SpaceUnavailableError

Connection = psycopg.Connection[Any]

_DEFAULTS = {
    "application_name": "raystorm",
    "connect_timeout": 5,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_SETTINGS = """
    SET LOCAL search_path = raystorm;
    SET LOCAL timezone = 'UTC';
    SET LOCAL datestyle = 'ISO';
    SET LOCAL intervalstyle = 'postgres';
    SET LOCAL extra_float_digits = 3;
    SET LOCAL standard_conforming_strings = on;
    SET LOCAL lock_timeout = '60s';
    SET LOCAL idle_in_transaction_session_timeout = '60s'
"""
_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; {_SETTINGS}"
_BEGIN_WRITE = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED; {_SETTINGS};
    SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off'
"""
_SCHEMAS = ("raystorm", "raystorm_own")
# Names and keys are bytes, since text cannot hold a zero byte. Users' tables go in `raystorm`.
_LAYOUT = f"""
    CREATE TABLE raystorm_own.format AS SELECT {FORMAT} AS version;
    CREATE TABLE raystorm_own.tables (folded text PRIMARY KEY, name text);
    CREATE TABLE raystorm_own.records (
        bucket bytea, key bytea, value bytea, PRIMARY KEY (bucket, key));
    CREATE TABLE raystorm_own.spans (
        log bytea, part int, start bigint, stop bigint, bytes bigint, PRIMARY KEY (log, part));
    CREATE TABLE raystorm_own.segments (
        log bytea, part int, stop bigint, rows int, width int, payload bytea,
        PRIMARY KEY (log, part, stop));
    ALTER TABLE raystorm_own.records ALTER value SET STORAGE EXTERNAL;
    ALTER TABLE raystorm_own.segments ALTER payload SET STORAGE EXTERNAL
"""
# By the start of their SQLSTATE: connection, conflict, resources, lock wait, shutdown, disk, and
# a standby after a failover.
_PASSING = ("08", "40", "53", "55P03", "57", "58", "25P03", "25006")


def client_options(url: str) -> dict[str, Any]:
    """Arguments for `psycopg.connect`. The URL's settings win over the defaults."""
    # A prepared statement fails once a column is added, or its type is changed.
    needed = {"autocommit": True, "prepare_threshold": None, "client_encoding": "UTF8"}
    return _DEFAULTS | conninfo_to_dict(url) | needed


def lock_id(*names: str) -> int:
    digest = hashlib.sha256(repr(("raystorm", *names)).encode()).digest()
    return int.from_bytes(digest[:8], signed=True)


def is_outage(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(_PASSING)


def is_open(db: Connection) -> bool:
    """A server says nothing on an idle connection, unless it is closing it."""
    if db.closed:
        return False
    watcher = poll()
    watcher.register(db, POLLIN)
    return not watcher.poll(0)


class Database:
    """Gives each thread a connection of its own for as long as it needs one."""

    def __init__(self, url: str) -> None:
        self.location = without_password(url)
        try:
            self._options = client_options(with_password_escaped(url))
        except psycopg.Error:
            raise SpaceError(
                f"{self.location} is not like postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
            ) from None
        # By process: a forked child must not speak on its parent's.
        self._idle: defaultdict[int, list[Connection]] = defaultdict(list)
        self._is_laid_out = False
        weakref.finalize(self, _close, self._idle)

    def connect(self) -> Connection:
        return psycopg.connect(**self._options)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            cause = error.diag.message_primary or str(error).partition("\n")[0]
            kind = SpaceUnavailableError if is_outage(error) else SpaceError
            is_cut_off = is_outage(error) and (error.sqlstate or "08").startswith(("08", "57P"))
            problem = "cannot connect to" if is_cut_off else "cannot use the space at"
            raise kind(f"{problem} {self.location}: {cause}") from None

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        idle = self._idle[os.getpid()]
        with self.explaining():
            db = _reusable(idle) or self.connect()
            try:
                if not self._is_laid_out:
                    self._lay_out(db)
                yield db
            finally:
                if db.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                    idle.append(db)
                else:
                    db.close()

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[Connection]:
        with self.connection() as db, _transaction(db, writes=writes):
            yield db

    def exists(self) -> bool:
        with self.explaining(), self.connect() as db:
            return _has_layout(db)

    def close(self) -> None:
        _close(self._idle)

    def _lay_out(self, db: Connection) -> None:
        if not _has_layout(db):
            with _transaction(db, writes=True):
                db.execute("SELECT pg_advisory_xact_lock(%s)", [lock_id("layout")])
                if not _has_layout(db):
                    self._create_schemas(db)
                    db.execute(_LAYOUT)
        [(version,)] = db.execute("SELECT version FROM raystorm_own.format")
        check_format(version, self.location)
        self._is_laid_out = True

    def _create_schemas(self, db: Connection) -> None:
        # IF NOT EXISTS would need CREATE on the database even when the schema is there.
        existing = {name for (name,) in db.execute("SELECT nspname::text FROM pg_namespace")}
        missing = [f"CREATE SCHEMA {name}" for name in _SCHEMAS if name not in existing]
        try:
            for statement in missing:
                db.execute(statement)
        except psycopg.errors.InsufficientPrivilege:
            owner = sql.Identifier(db.info.user).as_string()
            statements = " ".join(f"{statement} AUTHORIZATION {owner};" for statement in missing)
            raise SpaceError(
                f"the user of {self.location} may not create schemas. Have the database's owner "
                f"run: {statements}"
            ) from None


@contextmanager
def _transaction(db: Connection, *, writes: bool) -> Iterator[None]:
    """Unlike the client's own, it begins and applies the settings in one round trip."""
    try:
        db.execute(_BEGIN_WRITE if writes else _BEGIN_READ)
        yield
        if writes:
            db.commit()
    finally:
        # Also undoes any setting that a user's query has changed.
        with suppress(psycopg.Error):
            db.rollback()


def _has_layout(db: Connection) -> bool:
    found = "SELECT FROM pg_tables WHERE schemaname = 'raystorm_own' AND tablename = 'format'"
    return db.execute(found).rowcount > 0


def _reusable(idle: list[Connection]) -> Connection | None:
    with suppress(IndexError):
        while not is_open(db := idle.pop()):
            db.close()
        return db
    return None


def _close(idle: dict[int, list[Connection]]) -> None:
    with suppress(IndexError):
        while True:
            idle[os.getpid()].pop().close()
