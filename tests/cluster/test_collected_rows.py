"""On a durable space, collected rows wait for a consumer that finishes with them."""

import pyarrow as pa
import pytest

import raystorm as rs
from raystorm import trident
from raystorm.cluster.inlet import Inlet
from raystorm.space.collected import Backlog
from raystorm.topology.resuming import with_backlogs

NUMBER = rs.Schema.of({"n": int})


def numbers(api, count, name="in"):
    app = api.Topology("job")
    return (app.spout if api is rs else app.stream)(range(count), name=name, emits=NUMBER)


@pytest.mark.parametrize("api", [rs, trident], ids=["plain", "trident"])
def test_the_next_run_delivers_what_the_loop_had_not_got_past(tmp_path, api, eventually):
    stream, seen = numbers(api, 1000), []

    def backlog():
        return rs.Space(tmp_path).stream("job.in.collected").count()

    def fail_part_way():
        with rs.run(stream.topology, space=tmp_path, collect=stream) as running:
            running.wait()
            assert len(running.table()) == backlog() == 1000
            for row in running.rows():
                if row.n == 100:
                    if api is trident:  # as `kill -9` would find it
                        eventually(lambda: backlog() == 900)
                    raise ConnectionError
                seen.append(row.n)

    with pytest.raises(ConnectionError):
        fail_part_way()
    seen += rs.collect(numbers(api, 1200), space=tmp_path)["n"].to_pylist()
    assert seen == list(range(1200))
    assert backlog() == 0


def test_rows_that_any_loop_has_not_got_past_are_not_done():
    inlet = Inlet()
    for start in 0, 3, 6:
        inlet.add(pa.record_batch({"n": range(start, start + 3)}))
    slow, quick = inlet.take(), inlet.take()
    slow.rows_done, quick.rows_done = 1, 3
    inlet.put_back(quick)
    assert inlet.done == 1
    inlet.put_back(slow)
    assert inlet.done == 1
    assert [batch["n"].to_pylist() for batch in inlet.show()] == [[1, 2], [6, 7, 8]]


def test_new_code_that_would_strand_a_backlog_is_refused(tmp_path):
    space, other = rs.Space(tmp_path), rs.Schema.of({"n": str})
    backlog = Backlog(space, "job", "in", NUMBER)
    for _ in range(2):
        backlog.append([NUMBER.rows_to_batch([7])], 0)
    assert backlog.load() == (0, [NUMBER.rows_to_batch([7])])
    renamed = numbers(rs, 1, "renamed")
    with pytest.raises(rs.SpaceError, match="no longer has their stream"):
        rs.collect(renamed, space=space)
    with pytest.raises(rs.SpaceError, match="raystorm space drop"):
        Backlog(space, "job", "in", other)
    backlog.commit(1)
    assert Backlog(space, "job", "in", other).load() == (1, [])


def test_a_generators_rows_are_not_kept_since_it_makes_them_again():
    stream = rs.Topology("t").spout(lambda: [1], name="in", emits=NUMBER)
    assert not with_backlogs(stream.topology.build(collect=(stream,))).backlogged


@pytest.mark.parametrize("api", [rs, trident], ids=["plain", "trident"])
def test_to_collect_from_a_queue_needs_a_space(tmp_path, api):
    queue, app = rs.Space(tmp_path).stream("jobs", NUMBER), api.Topology("job")
    queue.write([1, 2])
    source = rs.SpaceStream("jobs", space=tmp_path, follow=False)
    with pytest.raises(rs.DefinitionError, match="'jobs' never reads a row twice"):
        rs.collect((app.spout if api is rs else app.stream)(source))
    assert queue.count() == 2
