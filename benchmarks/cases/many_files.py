"""What a source of many files costs while none of them changes."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import raystorm as rs
from benchmarks.cases.connectors import more_servers
from benchmarks.frame import Bench, Function, Report, Result, cached, case, cpu_s
from raystorm import trident
from raystorm.testing import Simulation

_FILES = 50_000
#: Long enough to hold one listing of the whole folder.
_IDLE_S = 51.0
_S3_IDLE_S = 600


def _small_files() -> Path:
    def fill(folder: Path) -> None:
        for number in range(_FILES):
            (folder / f"{number:06}.txt").write_text(f"line {number}\n")

    return cached(f"small-files-{_FILES}", fill)


def _counting(source: rs.Source, parallelism: int = 1) -> trident.Topology:
    app = trident.Topology("files", parallelism=parallelism)
    app.stream(source).persistent_aggregate("lines", count=trident.Count())
    return app


def _count(space: rs.Space) -> int:
    return sum(row["count"] for row in space.state("files", "lines").rows())


def follow(folder: Path) -> Report:
    Path("live").mkdir()
    (log := Path("live/app.log")).write_text("first\n")
    topology = _counting(rs.TextFiles(folder, "live", follow=True))
    with rs.Space("space") as space, rs.run(topology, space=space) as running:

        def wait_for(count: int, pause_s: float) -> float:
            started = time.monotonic()
            while sum(row["count"] for row in running.state("lines").rows()) < count:
                time.sleep(pause_s)
            return time.monotonic() - started

        wait_for(_FILES + 1, 0.5)
        time.sleep(2)
        actors = [psutil.Process(pid) for pid in running.pids().values()]
        before = cpu_s(actors)
        time.sleep(_IDLE_S)
        idle = (cpu_s(actors) - before) / _IDLE_S
        with log.open("a") as file:
            file.write("second\n")
        line_s = wait_for(_FILES + 2, 0.01)
        Path("live/new.log").write_text("third\n")
        figures = {"idle": 100 * idle, "line_s": line_s, "file_s": wait_for(_FILES + 3, 0.01)}
        running.stop(5)
        return Report(_count(space), figures=figures)


@case
def files_idle(bench: Bench) -> Iterator[Result]:
    """A followed folder of 50,000 files: its actors' CPU at rest, and the delay of a new line."""
    [run] = bench.race({"raystorm": Function(follow, _small_files())}, answer=_FILES + 3).values()
    yield Result("Following 50,000 files, at rest", "% of a core", run.figures["idle"], at_most=3)
    yield Result("An appended line is committed", "s", run.figures["line_s"], at_most=1)
    yield Result("A new file is committed", "s", run.figures["file_s"], at_most=1)


def rerun(folder: Path) -> Report:
    """In one process, so that its CPU time is all of the work and none of Ray's start-up."""
    with rs.Space("space") as space:
        for _ in range(2):
            started = time.process_time()
            with Simulation(_counting(rs.TextFiles(folder)), space=space) as simulation:
                simulation.drain()
            rerun_s = time.process_time() - started
        started = time.process_time()
        for name in os.listdir(folder):
            os.stat(f"{folder}/{name}")
        figures = {"rerun_s": rerun_s, "stat_s": time.process_time() - started}
        return Report(_count(space), figures=figures)


@case
def files_rerun(bench: Bench) -> Iterator[Result]:
    """A second run over 50,000 unchanged files, beside a `stat` of each."""
    [run] = bench.race({"raystorm": Function(rerun, _small_files())}, answer=_FILES).values()
    ours, theirs = run.figures["rerun_s"], run.figures["stat_s"]
    yield Result("A rerun over 50,000 files", "s of CPU", ours, "a stat of each", theirs, at_most=3)


def follow_s3() -> Report:
    """Virtual time passes, and the server's log counts the requests."""
    with more_servers.Moto() as server, rs.Space("space") as space:
        with server.client().open_output_stream(f"{(bucket := server.new_bucket())}/in/a") as file:
            file.write(b"line\n")
        source = rs.TextFiles(f"s3://{bucket}/in", follow=True, s3=server.s3())
        with Simulation(_counting(source, parallelism=4), space=space) as simulation:
            simulation.advance(1)
            before = (server.folder / "server.log").read_text().count("HTTP/1.1")
            simulation.advance(_S3_IDLE_S)
            requests = (server.folder / "server.log").read_text().count("HTTP/1.1") - before
        return Report(_count(space), figures={"requests": requests})


@case
def files_s3_idle(bench: Bench) -> Iterator[Result]:
    """The requests of four tasks that follow a quiet folder in moto's S3 for ten minutes."""
    [run] = bench.race({"raystorm": Function(follow_s3)}, answer=1).values()
    yield Result(
        "Following S3 for ten quiet minutes", "requests", run.figures["requests"], at_most=60
    )
