"""What only a space on a server can meet: logins, restarts and other versions."""

import datetime as dt
import os
import signal
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import redis
from click.testing import CliRunner
from servers import PASSWORD, Redis, free_port

import raystorm as rs
from raystorm.cli.main import main
from raystorm.space.errors import LockHeldError
from raystorm.space.records import Put


@pytest.fixture(params=["redis", "postgres"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def url(server):
    return server.empty_database()


def test_a_wrong_address_or_password_is_named_without_the_password(server, url):
    secret = "wr/o@n#g%zz"
    for wrong, message in [
        (url.replace(PASSWORD, secret), "password"),
        (url.replace(PASSWORD, secret).replace(str(server.port), str(free_port())), "refused"),
        (url.replace(PASSWORD, secret).replace(str(server.port), "port"), "is not like|port"),
    ]:
        with pytest.raises(rs.SpaceError, match=message) as refusal:
            rs.Space(wrong).tables()
        assert "n#g" not in "".join(traceback.format_exception(refusal.value))


def test_a_restart_is_an_outage_that_loses_no_write_and_no_lock(server, url, eventually):
    def is_held():
        try:
            rs.Space(url).lock("run").release()
        except LockHeldError:
            return True

    with rs.Space(url) as space, space.lock("run"):
        space.records.write([Put("b", "k", b"1")], durable=False)
        with server.down(), pytest.raises(rs.TransientError, match="cannot connect"):
            space.records.get("b", ["k"])
        assert space.records.get("b", ["k"]) == [b"1"]
        server.restart()
        space.records.write([Put("b", "k", b"2")])
        eventually(is_held)


def test_a_forked_child_does_not_keep_a_lock(url, spawn):
    space = rs.Space(url)
    holder = spawn(
        space, "import os, time; space.lock('run'); os.fork() or print(os.getpid()); time.sleep(60)"
    )
    child = int(holder.stdout.readline())
    try:
        with pytest.raises(LockHeldError):
            space.lock("run")
        holder.kill()
        holder.wait()
        space.lock("run").release()
    finally:
        os.kill(child, signal.SIGKILL)


def test_the_command_line_takes_a_url(url):
    def run(command, *arguments, lines=None):
        result = CliRunner().invoke(main, ["space", command, url, *arguments], lines)
        assert PASSWORD not in result.output
        return result.output

    assert "there is no space" in run("read", "t")
    run("create", "table", "t", "k:int", "--key", "k")
    run("write", "t", lines='{"k": 2}\n{"k": -1}')
    assert run("read", "t") == '{"k": -1}\n{"k": 2}\n'
    answer = "on Redis cannot run SQL" if url.startswith("redis") else '{"k": 2}'
    assert answer in run("query", "SELECT k FROM t WHERE k > ?", "0")


def test_a_newer_format_is_refused(url):
    rs.Space(url).tables()
    if url.startswith("redis"):
        redis.Redis.from_url(url).set("raystorm:format", 3)
    else:
        with psycopg.connect(url) as db:
            db.execute("UPDATE raystorm_own.format SET version = 3")
    with pytest.raises(rs.SpaceError, match="upgrade raystorm"):
        rs.Space(url).tables()


def test_nobody_builds_on_writes_that_redis_lost(redis_server, redis_url):
    with rs.Space(redis_url) as space:
        space.records.write([Put("b", "kept", b"")])
        redis.Redis.from_url(redis_url).config_set("appendonly", "no")
        space.records.write([Put("b", "lost", b"")])
        redis_server.restart()
        with pytest.raises(rs.SpaceError, match=r"may have lost writes.*appendonly yes"):
            space.records.write([Put("b", "next", b"")])
    afresh = rs.Space(redis_url).records
    afresh.write([Put("b", "next", b"")])
    assert list(dict(afresh.scan("b"))) == ["kept", "next"]


def test_a_full_redis_is_an_outage_and_one_that_evicts_is_refused(redis_server, redis_url):
    client, records = redis.Redis.from_url(redis_url), rs.Space(redis_url).records
    records.write([Put("b", "k", b"")])
    try:
        client.config_set("maxmemory", 1)
        with pytest.raises(rs.TransientError, match="maxmemory"):
            records.write([Put("b", "more", b"")])
        assert rs.Space(redis_url).records.scan("b") == [("k", b"")]
        client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        with pytest.raises(rs.SpaceError, match="noeviction"):
            rs.Space(redis_url).tables()
    finally:
        redis_server.restart()


@pytest.mark.parametrize(
    "setting",
    [("appendonly", "no"), ("appendfsync", "everysec"), ("no-appendfsync-on-rewrite", "yes")],
)
def test_a_redis_that_can_lose_writes_must_be_asked_for(redis_server, redis_url, setting):
    try:
        redis.Redis.from_url(redis_url).config_set(*setting)
        with pytest.raises(rs.SpaceError, match=r"appendfsync always.*\?durable=no"):
            rs.Space(f"{redis_url}?durable=yes").tables()
        with pytest.raises(rs.SpaceError, match="can lose writes"):
            rs.Space(redis_url).tables()
        for query in ("durable=no", "durable=no&socket_timeout=9"):
            assert rs.Space(f"{redis_url}?{query}").tables() == []
    finally:
        redis_server.restart()


def test_a_redis_that_hides_its_settings_must_be_declared_durable(redis_url):
    client = redis.Redis.from_url(redis_url)
    client.execute_command(f"ACL SETUSER hosted on >{PASSWORD} ~raystorm:* &* +@all -config")
    url = redis_url.replace("//", "//hosted")
    with pytest.raises(rs.SpaceError, match=r"forbids CONFIG GET.*\?durable=yes.*\?durable=no"):
        rs.Space(url).tables()
    assert rs.Space(f"{url}?durable=yes").tables() == []


def test_a_redis_cluster_is_refused():
    class Node(Redis):
        def command(self):
            cluster = "--cluster-enabled", "yes", "--cluster-port", str(free_port())
            return [*super().command(), *cluster]

    with Node() as node:
        with pytest.raises(rs.SpaceError, match="Redis Cluster"):
            rs.Space(f"{node.url}?durable=no").tables()
        assert "Redis Cluster" in CliRunner().invoke(main, ["space", "read", node.url, "t"]).output


def test_a_reader_can_make_room_in_a_full_redis(redis_url):
    client, stream = redis.Redis.from_url(redis_url), rs.Space(redis_url).stream("s", {"b": bytes})
    stream.register("t", "in")
    stream.write(bytes(4_000_000))
    try:
        client.config_set("maxmemory", 3_000_000)
        with pytest.raises(rs.TransientError, match="maxmemory"):
            stream.write(b"more")
        stream.commit("t", "in", {0: 1})
    finally:
        client.config_set("maxmemory", 0)
    assert stream.count() == 0


def test_a_redis_replica_that_has_lost_its_master_is_an_outage(redis_url):
    client, records = redis.Redis.from_url(redis_url), rs.Space(redis_url).records
    records.write([Put("b", "k", b"")])
    try:
        client.config_set("replica-serve-stale-data", "no")
        client.replicaof("127.0.0.1", free_port())
        with pytest.raises(rs.TransientError):
            records.get("b", ["k"])
    finally:
        client.replicaof("NO", "ONE")
        client.config_set("replica-serve-stale-data", "yes")


def test_a_redis_that_never_answers_is_not_given_the_time_of_a_busy_one(monkeypatch):
    monkeypatch.setattr("raystorm.space.redis.connection._CONNECT_S", 0.05)
    monkeypatch.setattr("raystorm.space.redis.connection._ANSWER_S", None)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        space = rs.Space(f"redis://127.0.0.1:{mute.getsockname()[1]}")
        with pytest.raises(rs.SpaceError, match="cannot connect"):
            space.tables()


@pytest.mark.parametrize(("end", "cause"), [("shop", "DATABASE"), ("0?timout=1", "'timout'")])
def test_a_redis_url_that_the_client_would_misread_is_refused(redis_url, end, cause):
    with pytest.raises(rs.SpaceError, match=f"is not like .*{cause}"):
        rs.Space(redis_url.removesuffix("0") + end).tables()


def test_a_redis_that_is_busy_with_a_script_is_an_outage(redis_url, eventually):
    client, space = redis.Redis.from_url(redis_url), rs.Space(redis_url)
    table = space.table("t", {"k": int}, key="k")
    client.config_set("busy-reply-threshold", 1)
    script = client.connection_pool.get_connection()
    script.send_command("EVAL", "while true do end", 0)

    def is_refused():
        try:
            table.get(1)
        except rs.TransientError as error:
            return "BUSY" in str(error)

    try:
        eventually(is_refused)
    finally:
        client.script_kill()
        script.disconnect()
        eventually(lambda: not is_refused())
        client.config_set("busy-reply-threshold", 5000)


def test_hundreds_of_threads_can_use_redis_at_once(redis_url, eventually):
    client, records = redis.Redis.from_url(redis_url), rs.Space(redis_url).records
    records.write([Put("b", "k", b"")])
    client.client_pause(60_000, all=False)
    with ThreadPoolExecutor(150) as pool:
        writes = [pool.submit(records.write, [Put("b", str(n), b"")]) for n in range(150)]
        try:
            eventually(lambda: client.info("clients")["blocked_clients"] == len(writes))
        finally:
            client.client_unpause()
    assert [write.exception() for write in writes] == [None] * len(writes)


def test_the_settings_of_postgres_change_no_value(postgres_url):
    with psycopg.connect(postgres_url) as db:
        for setting in ("extra_float_digits = 0", "datestyle = German", "intervalstyle = iso_8601"):
            db.execute(f"ALTER DATABASE {db.info.dbname} SET {setting}")
    row = (0.1 + 0.2, dt.datetime(2024, 2, 1, tzinfo=dt.UTC), dt.timedelta(days=-1, seconds=5))
    with rs.Space(postgres_url) as space:
        space.table("t", dict(zip("abc", map(type, row), strict=True)), key="a").put(row)
        assert space.query("SELECT * FROM t") == [row]


def test_a_space_leaves_nothing_in_a_poolers_sessions(pgbouncer_url):
    def session():
        return other.execute(
            "SELECT pg_backend_pid(), array_agg(name || setting ORDER BY name) FROM pg_settings "
            "WHERE name <> 'application_name'"
        ).fetchall()

    with psycopg.connect(pgbouncer_url, autocommit=True) as other, rs.Space(pgbouncer_url) as space:
        before = session()
        space.table("t", {"k": int}, key="k").put([1, 2])
        assert space.table("t").get(2) == (2,)
        assert space.query("SELECT set_config('work_mem', '1GB', false) AS s FROM t WHERE k = 1")
        assert session() == before


def test_a_lock_is_exclusive_behind_a_pooler(pgbouncer_url):
    with rs.Space(pgbouncer_url) as first, rs.Space(pgbouncer_url) as second:
        with first.lock("run"):
            with pytest.raises(LockHeldError):
                second.lock("run")
            first.records.write([Put("b", "k", b"1")])
        second.lock("run").release()


def test_a_lock_outlasts_timeouts_and_does_not_hold_back_vacuum(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute(f"ALTER DATABASE {db.info.dbname} SET idle_in_transaction_session_timeout = 50")
        db.execute(
            f"ALTER DATABASE {db.info.dbname} SET default_transaction_isolation=serializable"
        )
        with rs.Space(postgres_url) as space, space.lock("run"):
            db.execute("SELECT pg_sleep(0.1)")
            holders = db.execute(
                "SELECT backend_xid, backend_xmin FROM pg_stat_activity JOIN pg_locks USING (pid) "
                "WHERE locktype = 'advisory' AND datname = current_database()"
            )
            assert holders.fetchall() == [(None, None)]


def test_an_account_that_may_not_create_schemas_is_told_what_it_needs(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as owner:
        user = owner.info.dbname
        owner.execute(f"CREATE USER {user} PASSWORD '{PASSWORD}'")
        url = postgres_url.replace("//test:", f"//{user}:")
        with pytest.raises(rs.SpaceError, match="may not create schemas") as refusal:
            rs.Space(url).tables()
        owner.execute(str(refusal.value).partition("run: ")[2])
    with rs.Space(url) as space, space.lock("run"):
        space.table("t", {"k": int}, key="k").put(1)
        assert space.query("SELECT k FROM t") == [(1,)]


def test_a_postgres_that_is_out_of_room_says_so(postgres_url):
    with rs.Space(postgres_url) as space, psycopg.connect(postgres_url, autocommit=True) as db:
        space.table("t", {"k": int}, key="k").put(list(range(50_000)))
        db.execute(f"ALTER DATABASE {db.info.dbname} SET temp_file_limit = 0")
        db.execute(f"ALTER DATABASE {db.info.dbname} SET work_mem = 64")
        space.close()
        with pytest.raises(rs.TransientError, match=r"cannot use the space.*temp_file_limit"):
            space.query("SELECT k FROM t ORDER BY -k")


@pytest.mark.parametrize(
    ("scheme", "client", "package"),
    [("redis", "redis", "redis"), ("postgresql", "psycopg", "postgres")],
)
def test_a_missing_extra_gives_its_install_command(monkeypatch, scheme, client, package):
    for name in [name for name in sys.modules if name.startswith(f"raystorm.space.{package}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(rs.RaystormError, match=rf'pip install "\.\[{package}\]"'):
        rs.Space(f"{scheme}://127.0.0.1")
