"""Where a file is in doubt, the topology stops with a command that settles it."""

import os
import random
import shlex
import shutil
import time
from collections import Counter
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from test_rotation import COMPRESS, Log, counting, counts, run

import raystorm as rs
from raystorm import trident
from raystorm.cli.space import space as space_command
from raystorm.connectors.files import segments
from raystorm.connectors.files.file_bytes import InputFile
from raystorm.connectors.files.storage import S3
from raystorm.testing import Simulation

pytestmark = pytest.mark.usefixtures("copies_settle_at_once")


def settle(stop, start):
    """Run the command that the error gives."""
    command = str(stop).partition("raystorm space ")[2].partition(" --from")[0]
    result = CliRunner().invoke(space_command, [*shlex.split(command), "--from", str(start)])
    assert result.exit_code == 0, result.output


def sed(path, old, new, backup=None):
    (temporary := path.with_name(".sed")).write_text(path.read_text().replace(old, new))
    if backup:
        path.rename(backup)
    temporary.replace(path)


@pytest.mark.parametrize(("start", "added"), [("start", 1002), ("end", 0), (1001, 2)])
@pytest.mark.parametrize("backup", [None, "app.log.1"])
def test_an_edit_of_a_followed_file_stops_it_until_it_is_settled(
    folder, space, backup, start, added
):
    (log := Log(folder)).write(1000)
    source = rs.TextFiles(folder, follow=True)
    with counting(source, space) as simulation:
        simulation.advance(1)
        log.write(2)
        sed(log.path, "line", "LINE") if not backup else sed(
            log.path, "e 3\n", "\n", folder / backup
        )
        with pytest.raises(rs.InputError) as stop:
            simulation.advance(3)
    assert sum(counts(space).values()) == 1000
    settle(stop.value, start)
    # To say that the new file is all new is to say that its backup is a rotated log.
    added += 2 * (start == "start" and bool(backup))
    for more in 0, 3:
        log.write(more)
        assert sum(run(rs.TextFiles(folder), space).values()) == 1000 + added + more


def test_a_bad_record_can_be_mended_in_an_editor(folder, space):
    (path := folder / "a.json").write_text('{"line": "a"}\n')
    source = rs.JsonLinesFiles(path, emits={"line": str})
    run(source, space)
    path.write_text(path.read_text() + '{"line": b}\n')
    with pytest.raises(rs.InputError, match="line 2"):
        run(source, space)
    sed(path, "b", '"b"')
    assert run(source, space) == {"a": 1, "b": 1}


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROTATION_SEEDS", "10"))))
def test_any_mix_of_rotations_edits_and_restarts_is_an_exact_count_or_a_stop(folder, space, seed):
    chance, log = random.Random(seed), Log(folder, heading := "line\n" * (seed % 2))
    paths, simulation = folder / chance.choice(["", "*.log", "app.log"]), None

    def source(follow):
        if heading:
            return rs.CsvFiles(paths, emits={"line": str}, follow=follow)
        return rs.TextFiles(paths, follow=follow)

    def catch_up():
        nonlocal simulation
        simulation = simulation or counting(source(follow=True), space)
        simulation.advance(1.6)

    def stop():
        nonlocal simulation
        if simulation:
            simulation.stop()
        simulation = None

    def edit():
        """Of a line that has been read, so that it must stop."""
        log.write(9)
        catch_up()
        text, backup = log.path.read_text(), folder / chance.choice(["app.log.0", "app.log~", "x"])
        if chance.random() < 0.5:
            stop()
        if (kind := chance.choice(["sed", "sed with a backup", "cp and write"])) == "cp and write":
            shutil.copyfile(log.path, backup)
            log.path.write_text(text.replace(log.written[-3], "edited"))
        else:
            sed(log.path, log.written[-3], "edited", None if kind == "sed" else backup)
        log.write(chance.choice([0, 2]))
        with pytest.raises(rs.InputError, match="raystorm space settle") as error:
            catch_up()
        stop()
        settle(error.value, text.count("\n") + 1)
        catch_up()

    def rerun():
        stop()
        assert run(source(follow=False), space) == Counter(log.written)

    def crash():
        if simulation:
            simulation.kill("lines")

    def write():
        time.sleep(0.005)  # a file's time moves in ticks
        log.write(chance.choice([1, 3, 600]))

    def compress():
        log.compress(chance.choice(list(COMPRESS)))

    steps = [write] * 4 + [log.rename, log.copytruncate, catch_up] * 2
    with patch.object(segments, "SEGMENT_BYTES", 4096):
        catch_up()
        for step in chance.choices([*steps, compress, stop, rerun, crash, edit], k=12):
            step()
        catch_up()
        stop()
    assert counts(space) == Counter(log.written)


def test_a_rerun_opens_no_unchanged_file(folder, space):
    (folder / "a").write_text("a\n")
    (folder / "b").write_bytes(COMPRESS[".xz"](b"b\n"))
    run(rs.TextFiles(folder), space)
    with patch.object(InputFile, "_confirm", side_effect=AssertionError):
        assert run(rs.TextFiles(folder), space) == {"a": 1, "b": 1}


def test_a_sink_inside_its_source_does_not_feed_it(folder):
    def copying(to):
        app, source = trident.Topology("t"), rs.TextFiles(folder, follow=True)
        app.stream(source).write_to(rs.FileSink(to, format="jsonl", interval_s=1))
        return app

    (folder / "a").write_text("a\n")
    with Simulation(copying(folder / "out")) as simulation:
        simulation.advance(6)
    assert [path.read_text().count("\n") for path in (folder / "out").glob("*.jsonl")] == [1]
    with pytest.raises(rs.DefinitionError, match="a folder of its own"):
        Simulation(copying(folder))


class TestS3:
    @pytest.fixture(autouse=True)
    def _bucket(self, moto_server):
        self.server, self.key = moto_server, f"{moto_server.new_bucket()}/in/a"
        self.put(b"one\n")

    def put(self, data):
        with self.server.client().open_output_stream(self.key) as stream:
            stream.write(data)

    def source(self, **options):
        return rs.TextFiles(f"s3://{self.key[:-2]}", s3=self.server.s3(), **options)

    def test_an_overwritten_object_is_read_on_or_settled(self, space):
        with counting(self.source(follow=True), space) as simulation:
            simulation.advance(1)
            self.put(b"one\ntwo\n")
            simulation.advance(3)
            assert counts(space) == {"one": 1, "two": 1}
            self.put(b"ONE\nTWO\n")
            with pytest.raises(rs.InputError, match="raystorm space settle") as stop:
                simulation.advance(4)
        settle(stop.value, 2)
        assert run(self.source(), space) == {"one": 1, "two": 1, "TWO": 1}
        self.put(b"three\n")
        assert run(self.source(if_replaced="new"), space)["three"] == 1

    def test_an_object_overwritten_at_once_with_as_many_bytes_is_seen(self, space):
        run(self.source(), space)
        self.put(b"two\n")
        assert run(self.source(if_replaced="new"), space) == {"one": 1, "two": 1}

    @pytest.mark.parametrize(("poll_s", "listings"), [(None, range(10, 20)), (20, range(4, 6))])
    def test_one_task_lists_and_less_often_while_nothing_changes(self, space, poll_s, listings):
        with (
            counting(self.source(follow=True, poll_s=poll_s), space) as simulation,
            patch.object(S3, "objects_at", autospec=True, side_effect=S3.objects_at) as listing,
        ):
            simulation.advance(70)
        assert listing.call_count in listings
