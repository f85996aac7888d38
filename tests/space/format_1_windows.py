"""Made `format_1_windows.tar.gz` with raystorm 0.1.0. Never make it again.

It has the kinds of state that `format_1.py` lacks, and whose form has changed the most since.
"""

import tarfile
import tempfile
from pathlib import Path

from format_1 import EVENT, EVENTS, History

import raystorm as rs
from raystorm import trident
from raystorm.testing import Simulation

ARCHIVE = Path(__file__).with_suffix(".tar.gz")
STOPPED_AT = 95


def visits(*, follow, tasks):
    app = trident.Topology("shop", parallelism=tasks)
    source = rs.SpaceStream("events", EVENT, follow=follow)
    events = app.stream(source, name="events").event_time("time", lag_s=2, idle_s=1e6)
    large = events.filter(lambda row: row.cents > 80).project("user", other="cents", at="time")
    sessions = events.group_by("user").window(trident.Session(9), name="session")
    within = trident.Interval(before_s=6, after_s=14)
    results = {
        "session": sessions.aggregate(history=History()),
        "near": events.join(large, "user", name="near", how="outer", within=within),
    }
    for name, stream in results.items():
        grouped = stream.group_by(*stream.schema.names)
        grouped.persistent_aggregate(f"{name}_results", times=trident.Count())
    return app


def make(folder):
    space = rs.Space(folder / "live")
    events = space.stream("events", EVENT)
    with Simulation(visits(follow=True, tasks=2), space=space) as simulation:
        for start in range(0, STOPPED_AT, 5):
            events.write(EVENTS[start : start + 5])
            simulation.advance(1)
        space.back_up(folder / "space")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "x:gz") as archive:
        make(Path(scratch))
        archive.add(Path(scratch, "space"), "space")
