import time
from collections import Counter

import pytest
from servers import PASSWORD, free_port

import raystorm as rs
from raystorm.connectors.decoders import Decode
from raystorm.connectors.rabbitmq import RabbitSpout
from raystorm.testing import Simulation

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def run_until(simulation, condition):
    """The broker keeps real time, and the simulation its own."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        simulation.advance(0.05)
        time.sleep(0.002)


def test_failed_rows_are_replayed_and_all_are_acked(rabbit_server):
    queue = rabbit_server.new_queue(b'{\n"n": %d}' % n for n in range(500))
    seen = []

    @rs.bolt()
    def fail_some(row):
        seen.append(row.n)
        if row.n % 100 == 7 and seen.count(row.n) == 1:
            raise rs.Fail

    topology = rs.Topology("t")
    spout = RabbitSpout(rabbit_server.url, queue, emits={"n": int}, prefetch=64)
    topology.spout(spout).bolt(fail_some)
    with Simulation(topology) as simulation:
        run_until(simulation, lambda: len(seen) == 505)
    assert sorted(seen) == sorted([*range(500), *range(7, 500, 100)])
    assert rabbit_server.depth(queue) == 0


def numbers(count):
    return [b'{"n": %d}' % n for n in range(count)]


def reading(server, queue, **options):
    topology = rs.Topology("t")
    spout = RabbitSpout(server.url, queue, emits={"n": int}, **options)
    return topology, topology.spout(spout, name="in")


def test_replays_do_not_count_towards_the_delivery_limit(rabbit_server):
    queue, tries = rabbit_server.new_queue(numbers(100), delivery_limit=2), Counter()

    @rs.bolt()
    def fail_often(row):
        tries[row.n] += 1
        if tries[row.n] <= 6:
            raise rs.Fail

    topology, rows = reading(rabbit_server, queue)
    rows.bolt(fail_often)
    with Simulation(topology) as simulation:
        run_until(simulation, lambda: simulation.counters()["in"].get("acked") == 100)
    assert tries == dict.fromkeys(range(100), 7)


def test_good_messages_are_finished_before_a_bad_one_stops_the_topology(rabbit_server, eventually):
    queue, seen = rabbit_server.new_queue([b"bad", *numbers(100)], delivery_limit=20), []
    topology, rows = reading(rabbit_server, queue)
    rows.bolt(lambda row: seen.append(row.n), name="keep")
    with pytest.raises(rs.InputError, match="b'bad' from queue"):
        run_until(Simulation(topology), lambda: False)
    assert seen == list(range(100))
    eventually(lambda: rabbit_server.depth(queue) == 1)


def test_runs_that_finish_nothing_put_only_one_message_at_risk(rabbit_server, eventually):
    queue, seen = rabbit_server.new_queue(numbers(20), delivery_limit=4), []

    @rs.bolt()
    def broken(row):
        seen.append(row.n)
        raise rs.Fail

    for held in 20, 20, 20, 1, 1:
        topology, rows = reading(rabbit_server, queue)
        rows.bolt(broken)
        with Simulation(topology) as simulation:
            run_until(simulation, lambda: len(set(seen)) == held)  # noqa: B023
        seen.clear()
        eventually(lambda: rabbit_server.depth(queue) >= 19)
    topology, rows = reading(rabbit_server, queue)
    with Simulation(topology) as simulation:
        run_until(simulation, lambda: {row.n for row in simulation.output(rows)} >= {*range(1, 20)})


@pytest.mark.parametrize("kind", [{"delivery_limit": 20}, {"auto_delete": True}], ids=str)
def test_a_deactivated_spout_stops_prefetching_and_keeps_its_queue(rabbit_server, eventually, kind):
    queue = rabbit_server.new_queue(numbers(1), **kind)
    topology, rows = reading(rabbit_server, queue)
    with Simulation(topology) as simulation:
        run_until(simulation, lambda: simulation.output(rows))
        simulation.deactivate()
        sent = 1

        def messages_pile_up():
            nonlocal sent
            rabbit_server.publish(queue, numbers(10))
            sent += 10
            return rabbit_server.depth(queue) >= 50

        eventually(messages_pile_up)
        waiting = rabbit_server.depth(queue)
        time.sleep(0.3)
        assert rabbit_server.depth(queue) >= waiting - 1
        assert sent < 4096  # or they piled up only behind a full prefetch
        simulation.activate()
        run_until(simulation, lambda: len(simulation.output(rows)) == sent)


def test_a_full_prefetch_hurries_the_acks():
    topology = rs.Topology("t")
    topology.spout(RabbitSpout("amqp://localhost/", "q", prefetch=64), name="in")
    assert topology.build().components["in"].options.max_pending == 64


def test_a_bad_message_stops_the_topology_and_stays_or_is_a_dead_letter(rabbit_server, eventually):
    queue = rabbit_server.new_queue([b'{"n": "x"}', b"", b'{"n": 1}'])
    topology = rs.Topology("t")
    topology.spout(RabbitSpout(rabbit_server.url, queue, emits={"n": int}))
    with pytest.raises(rs.InputError, match=r"\"x\"}' from queue .*field 'n'"):
        run_until(Simulation(topology), lambda: False)
    eventually(lambda: rabbit_server.depth(queue) == 2)

    topology = rs.Topology("t")
    bodies = topology.spout(RabbitSpout(rabbit_server.url, queue), name="in")
    rows = bodies.bolt(Decode({"n": int}, field="body"), on_error="dead_letter")
    with Simulation(topology) as simulation:
        run_until(simulation, lambda: simulation.counters()["in"]["acked"] == 2)
    assert (simulation.output(rows), rabbit_server.depth(queue)) == ([], 0)


def test_mistakes_are_errors_at_the_start_without_the_password(rabbit_server):
    for url, queue, message in [
        (rabbit_server.url.replace(PASSWORD, f"{PASSWORD}-not"), "q", "ACCESS_REFUSED"),
        (f"amqp://test:{PASSWORD}@127.0.0.1:{free_port()}/", "q", "Connection"),
        (rabbit_server.url, "absent", "NOT_FOUND"),
    ]:
        topology = rs.Topology("t")
        topology.spout(RabbitSpout(url, queue))
        with pytest.raises(rs.InputError, match=message) as caught:
            Simulation(topology).advance(1)
        assert PASSWORD not in str(caught.value)


def test_tls_checks_the_brokers_certificate(rabbit_server, monkeypatch):
    url = f"amqps://test:{PASSWORD}@127.0.0.1:{rabbit_server.tls_port}/"
    topology = rs.Topology("t")
    rows = topology.spout(RabbitSpout(url, rabbit_server.new_queue([b"a"])))
    with pytest.raises(rs.InputError, match="certificate verify failed"):
        Simulation(topology).advance(1)
    monkeypatch.setenv("SSL_CERT_FILE", str(rabbit_server.certificate))
    with Simulation(topology) as simulation:
        run_until(simulation, lambda: simulation.output(rows))
    assert [row.body for row in simulation.output(rows)] == [b"a"]


def test_a_crash_of_the_broker_loses_nothing(rabbit_server):
    bodies = {b"%d" % n for n in range(300)}
    topology = rs.Topology("t")
    spout = RabbitSpout(rabbit_server.url, rabbit_server.new_queue(bodies), prefetch=10)
    rows = topology.spout(spout)
    with Simulation(topology) as simulation:
        run_until(simulation, lambda: simulation.output(rows))
        rabbit_server.restart()
        run_until(simulation, lambda: {row.body for row in simulation.output(rows)} == bodies)
    assert "trying again" in simulation.notices[0]
