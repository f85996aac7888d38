"""Which space a run gets. The choice is made before Ray is needed."""

import gc
import os

import pytest

import raystorm as rs
from raystorm import trident
from raystorm.cluster import embedded
from raystorm.space import dead_letters


class ChosenError(Exception):
    pass


def chosen(start, **options):
    class Telling(rs.Topology):
        def build(self, *, space, **_):
            space.stream("touched", {"n": int})
            raise ChosenError(space.location)

    topology = Telling("where")
    topology.spout([1], emits={"n": int}).bolt(lambda row: None, name="sink")
    with pytest.raises(ChosenError) as choice:
        start(topology, **options)
    return choice.value.args[0]


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr("raystorm.cluster.directory.connect", lambda address: None)
    monkeypatch.setattr("raystorm.cluster.launch._connect", lambda address: None)
    monkeypatch.setattr("raystorm.cluster.placement.is_on_head", lambda: True)
    monkeypatch.setattr(embedded, "joins_cluster", lambda address=None: address is not None)
    return str(tmp_path / "raystorm" / "space")


def test_a_foreground_run_gets_a_space_that_goes_with_it(data_folder):
    location = chosen(rs.run)
    gc.collect()
    assert location != data_folder
    assert not os.path.exists(location)


def test_what_must_outlast_a_run_is_in_the_data_folder(data_folder):
    assert chosen(rs.submit) == data_folder
    assert chosen(rs.run, address="auto") == data_folder


def test_collect_starts_afresh_on_a_cluster_too(data_folder):
    assert chosen(lambda topology: rs.collect(topology["sink"], address="auto")) != data_folder


@pytest.mark.parametrize("api", [rs, trident], ids=["plain", "trident"])
def test_a_run_with_no_space_starts_afresh_and_keeps_its_dead_letters(
    data_folder, api, monkeypatch
):
    monkeypatch.setattr("raystorm.cluster.launch._connect", embedded.ensure_ray)

    def shares(numbers, offset):
        app = api.Topology("shares", max_tries=1)
        add = app.spout if api is rs else app.stream
        stream = add(numbers, name="in", emits={"n": int})
        add = stream.bolt if api is rs else stream.map
        options = {"name": "divide", "emits": {"n": int}, "on_error": "dead_letter"}
        return rs.collect(add(lambda row: 100 // (row.n + offset), **options))["n"].to_pylist()

    assert shares([5, 0], offset=0) == [20]
    space = rs.Space(data_folder)
    [letters] = space.streams()
    assert dead_letters.release(space, letters) == 1
    assert sorted(shares([5, 0], offset=5)) == [10, 20, 20]
    assert space.stream(letters).count() == 0


def test_late_rows_outlive_a_run_with_no_space(data_folder, monkeypatch):
    monkeypatch.setattr("raystorm.cluster.launch._connect", embedded.ensure_ray)

    def counts(times):
        rows = trident.Topology("tens").stream(times, name="in", emits={"time": int})
        tens = rows.event_time("time", lag_s=0).window(trident.Tumbling(10))
        return rs.collect(tens.aggregate(n=trident.Count()))["n"].to_pylist()

    assert counts([11, 2]) == [1]
    space = rs.Space(data_folder)
    assert dead_letters.release(space, "tens.in late.dead") == 1
    assert counts([1]) == [2]


@pytest.mark.parametrize("start", [rs.run, rs.submit])
def test_a_space_in_rays_upload_folder_is_refused(start, tmp_path):
    with pytest.raises(rs.DefinitionError, match="folder that Ray uploads"):
        chosen(start, space=tmp_path / "runtime_resources" / "working_dir_files" / "data")
