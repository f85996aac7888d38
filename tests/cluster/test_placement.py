"""Where tasks go, and what can never fit, on clusters that exist only as numbers."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import ray

import raystorm as rs
from raystorm import trident
from raystorm.cluster import embedded
from raystorm.cluster.placement import Machine, check_fits, choose, worker_types
from raystorm.connectors.database.upsert import Upsert
from raystorm.connectors.files.sink import FileSink
from raystorm.topology.graph import TaskId

HEAD = Machine("head", "", 0, {"node:__internal_head__": 1})
SMALL = Machine("small", "", 0, {"CPU": 2})
LARGE = Machine("large", "", 0, {"CPU": 4, "GPU": 1})


def placed(machines, **tasks):
    taken = {}
    for component, count in tasks.items():
        for task in (TaskId(component, index) for index in range(count)):
            taken[task] = choose(task, machines, taken)
    return Counter(taken.values())


def test_tasks_spread_by_cpus_and_spare_a_head_that_has_none():
    assert placed([HEAD, SMALL, LARGE], count=6) == {"small": 2, "large": 4}
    assert placed([HEAD, SMALL, LARGE], a=1, b=1, c=1) == {"small": 1, "large": 2}
    assert placed([HEAD], count=2) == {"head": 2}


def check(*options, types=()):
    topology = rs.Topology("t")
    for index, each in enumerate(options):
        topology.spout([{"n": 1}], name=f"s{index}", **each)
    check_fits(topology.build(), [HEAD, SMALL, LARGE], types, "small")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([{"num_cpus": 5}], "asks for 5 CPU, but .* more than 0"),
        ([{"num_cpus": 3, "parallelism": 2}], "more than 1"),
        ([{"num_gpus": 0.5, "parallelism": 3}], "more than 2"),
        ([{"num_cpus": 4}, {"num_cpus": 1, "parallelism": 3}], "7 CPU in all"),
        ([{"num_gpus": 1, "on_driver_node": True}], "the driver's node"),
    ],
)
def test_what_can_never_fit_is_refused(options, message):
    with pytest.raises(rs.ClusterError, match=message):
        check(*options)


def test_nodes_that_an_autoscaler_may_start_count_as_room():
    check({"num_cpus": 0.1, "parallelism": 60})
    check({"num_cpus": 8, "parallelism": 2}, types=[({"CPU": 8}, 2)])
    check({"num_gpus": 1, "parallelism": 9}, types=[({"GPU": 1}, 8)])
    with pytest.raises(rs.ClusterError, match="more than 2"):
        check({"num_cpus": 8, "parallelism": 3}, types=[({"CPU": 8}, 2)])


@pytest.mark.parametrize(
    "options",
    [
        {"num_cpus": 1.5},
        {"num_gpus": -1},
        {"custom_resources": {"CPU": 1}},
        {"custom_resources": 1},
    ],
)
def test_a_request_that_ray_would_reject_is_refused_at_definition(options):
    with pytest.raises(rs.DefinitionError):
        check(options)


def test_whatever_uses_a_file_on_disk_stays_on_the_drivers_node(tmp_path):
    (tmp_path / "in.txt").touch()
    app = trident.Topology("files", parallelism=2)
    lines = app.stream(rs.TextFiles(tmp_path / "in.txt"), name="read")
    lines.shuffle().write_to(FileSink(tmp_path / "out"), name="write")
    lines.write_to(Upsert(tmp_path / "db", "lines", key="line"), name="upsert")
    lines.group_by("line").persistent_aggregate("count", n=trident.Count())
    stages = app.build(on_cluster=True).components.values()
    assert [stage.name for stage in stages if not stage.options.on_driver_node] == ["count"]


def test_node_types_are_read_from_the_file_that_the_autoscaler_was_given(tmp_path):
    embedded.ensure_ray()
    assert worker_types() == []
    kinds = {"head": {}, "big": {"resources": {"CPU": 8}, "max_workers": 3}}
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"head_node_type": "head", "available_node_types": kinds}))
    address = ray.get_runtime_context().gcs_address
    options = f"--gcs-address={address}", f"--autoscaling-config={config}"
    command = sys.executable, "-c", "import sys; sys.stdin.read()", *options
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        assert worker_types() == [({"CPU": 8}, 3)]
