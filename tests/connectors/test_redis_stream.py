import datetime as dt
import socket
from contextlib import nullcontext
from decimal import Decimal
from types import SimpleNamespace

import pytest
import redis
from servers import PASSWORD

import raystorm as rs
from raystorm import trident
from raystorm.connectors.decoders import Decode
from raystorm.connectors.redis_stream import RedisStream
from raystorm.testing import Simulation


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url) as opened:
        yield opened


def add(client, numbers):
    with client.pipeline() as together:
        for n in numbers:
            together.xadd("s", {"n": n})
        return together.execute()


def reading(source):
    topology = rs.Topology("t")
    topology.spout(source, name="in")
    return Simulation(topology)


def summing(source, space, **options):
    app = trident.Topology("t")
    numbers = app.stream(source, name="in", transaction_rows=40)
    numbers.group_by("n").persistent_aggregate("seen", times=trident.Count())
    return Simulation(app, space=space, **options)


def seen(url, space, **options):
    with summing(RedisStream(url, "s", {"n": int}, follow=False, **options), space) as run:
        run.drain()
        return run.state("seen").to_dict()


def test_fields_are_parsed_to_their_types(client, redis_url):
    client.xadd("s", {"n": 1, "at": "2024-05-01T12:00:00Z", "price": "0.10", "x": ""}, id="1-1")
    client.xadd("s", {"raw": b"\xff", "n": -2}, id="5-0")
    fields = {"n": int, "at": dt.datetime | None, "price": Decimal | None, "raw": bytes | None}
    source = RedisStream(redis_url, "s", {"id": str} | fields, id_field="id", follow=False)
    with reading(source) as run:
        run.drain()
        assert run.output("in") == [
            ("1-1", 1, dt.datetime(2024, 5, 1, 12, tzinfo=dt.UTC), Decimal("0.1"), None),
            ("5-0", -2, None, None, b"\xff"),
        ]


def test_following_from_the_latest_through_a_restart(client, redis_server, redis_url):
    add(client, [1])
    with reading(RedisStream(redis_url, "s", {"n": int}, start="latest")) as run:
        add(client, [2])
        run.advance(0.1)
        redis_server.restart()
        add(client, [3])
        run.advance(1)
        assert run.output("in") == [(2,), (3,)]


def test_counts_are_exact_through_crashes(client, redis_url, tmp_path):
    add(client, range(500))
    source = RedisStream(redis_url, "s", {"n": int}, follow=False)
    with summing(source, tmp_path, faults=rs.testing.Faults(delay_s=0.01)) as run:
        for committed in (1, 80, 160):
            while len(run.state("seen").to_dict()) < committed:
                run.advance(0.002)
            run.kill_coordinator()
        assert len(run.state("seen").to_dict()) < 500
        run.drain()
    add(client, [500])
    assert seen(redis_url, tmp_path) == dict.fromkeys(range(501), 1)


def test_entries_that_were_trimmed_unread_stop_the_topology(client, redis_url, tmp_path):
    ids = add(client, range(3))
    client.xdel("s", ids[1])
    assert sorted(seen(redis_url, tmp_path)) == [0, 2]
    add(client, [3, 4])
    client.xtrim("s", 2, approximate=False)
    assert len(seen(redis_url, tmp_path)) == 4
    add(client, [5, 6, 7])
    client.xtrim("s", 1, approximate=False)
    with pytest.raises(rs.RaystormError, match=r"2 entries of stream 's' .* were deleted"):
        seen(redis_url, tmp_path)
    assert sorted(seen(redis_url, tmp_path, expired="skip")) == [0, 2, 3, 4, 7]


@pytest.mark.parametrize("is_lost", [False, True])
def test_xdel_neither_fakes_nor_hides_a_trim_of_unread_entries(client, redis_url, is_lost):
    ids = add(client, range(12))
    client.xdel("s", ids[1], ids[2], ids[9], ids[10])
    source = RedisStream(redis_url, "s", {"n": int})
    source.partitions()
    source.prepare(SimpleNamespace())
    reader = source.open("s", None)
    assert reader.read(3)["n"].to_pylist() == [0, 3, 4]
    client.xtrim("s", minid=ids[5 + is_lost], approximate=False)
    with pytest.raises(rs.InputError, match="1 entries") if is_lost else nullcontext():
        assert source.open("s", reader.position).read(9)["n"].to_pylist() == [5, 6, 7, 8, 11]
    source.close()


def test_xdel_and_a_trim_between_runs_lose_nothing(client, redis_url, tmp_path):
    add(client, range(3))
    seen(redis_url, tmp_path)
    ids = add(client, [3, 4, 5])
    client.xdel("s", ids[1])
    client.xtrim("s", minid=ids[0], approximate=False)
    assert sorted(seen(redis_url, tmp_path)) == [0, 1, 2, 3, 5]


def test_latest_loses_nothing_that_comes_after_the_first_start(client, redis_url, tmp_path):
    add(client, [1])
    assert seen(redis_url, tmp_path, start="latest") == {}
    add(client, [2])
    assert seen(redis_url, tmp_path, start="latest") == {2: 1}


def test_a_stream_that_was_made_again_stops_the_topology(client, redis_url, tmp_path):
    add(client, [1, 2])
    seen(redis_url, space := tmp_path / "my space")
    add(client, [3])
    client.delete("s")
    add(client, [4])
    with pytest.raises(rs.RaystormError, match=r"made again.*reset '.*my space' t --source in"):
        seen(redis_url, space)


def test_an_undecodable_entry_stops_the_topology_or_is_a_dead_letter(client, redis_url, tmp_path):
    ids = add(client, [1, "two", 3])
    with pytest.raises(rs.RaystormError, match=f"entry {ids[1].decode()} .*'n' is declared int"):
        seen(redis_url, None)
    app = trident.Topology("t")
    raw = app.stream(RedisStream(redis_url, "s", {"n": bytes}, follow=False))
    numbers = raw.map(Decode({"n": int}, int, field="n"), on_error="dead_letter")
    with Simulation(app, space=tmp_path, collect=[numbers], raise_errors=False) as run:
        run.drain()
        assert run.output(numbers) == [(1,), (3,)]


def test_an_address_that_never_answers_is_an_error_at_the_start(monkeypatch):
    monkeypatch.setattr("raystorm.space.redis.connection._CONNECT_S", 0.05)
    monkeypatch.setattr("raystorm.space.redis.connection._ANSWER_S", None)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"redis://127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(rs.RaystormError, match="cannot connect"):
            seen(url, None)


def test_refusals(redis_url):
    with pytest.raises(rs.InputError, match="there is no stream 's' at redis://:"):
        seen(redis_url, None)
    with pytest.raises(rs.RaystormError, match="cannot log in") as refusal:
        seen(redis_url.replace(PASSWORD, "wrong-one"), None)
    assert "wrong-one" not in str(refusal.value)
    with pytest.raises(rs.DefinitionError, match="declare it as bytes"):
        RedisStream(redis_url, "s", {"n": object})
