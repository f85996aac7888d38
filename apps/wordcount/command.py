"""`raystorm wordcount`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import get_args

import click
import pyarrow as pa

import raystorm as rs
from raystorm import web

from .. import serving
from . import exactly_once, report, storm
from .inputs import lines_of
from .splitting import Code

_TABLE_ROWS = 20
_PROGRESS_S = 0.25
_ROUTE = "/drpc/words/SENTENCE"

_Show = Callable[[pa.Table], None]


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--top",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"Show the N commonest words; 0 means all.  [default: {_TABLE_ROWS}, or all with --json]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, word to count.")
@click.option("--space", metavar="PATH", help="Keep the counts here, and go on from those it has.")
@click.option("--follow", is_flag=True, help="Wait for more lines and new files, until stopped.")
@web.serve_options(_ROUTE)
@click.option(
    "--api",
    type=click.Choice(["trident", "storm"]),
    default="trident",
    show_default=True,
    help="Count exactly once on disk, or with plain spouts and bolts in memory.",
)
@click.option(
    "--code",
    type=click.Choice(get_args(Code)),
    default="batch",
    show_default=True,
    help="Split whole Arrow batches, or call a Python function for each line.",
)
@click.option(
    "--parallelism",
    type=click.IntRange(min=1),
    default=min(os.cpu_count() or 1, 4),
    metavar="N",
    help="Tasks for each step.  [default: one for each core, up to 4]",
)
@click.option("--encoding", default="utf-8", show_default=True, help="The input's encoding.")
def wordcount(
    paths: tuple[str, ...],
    top: int | None,
    as_json: bool,
    space: str | None,
    follow: bool,
    port: int | None,
    host: str,
    token: str | None,
    api: str,
    code: Code,
    parallelism: int,
    encoding: str,
) -> None:
    """Count the words in text files, or in a Kafka topic.

    A PATH is a file, a folder, a glob, or - for standard input, and may be gzipped. It can also be
    kafka://HOST:PORT/TOPIC. Words are separated by white space, and keep their case. Ctrl-C shows
    the counts so far.
    """
    lines = lines_of(paths, encoding=encoding, follow=follow)
    if top is None:
        top = 0 if as_json else _TABLE_ROWS
    show = partial(report.print_counts, top=top, as_json=as_json)
    if api == "storm":
        if space is not None or port is not None:
            raise click.UsageError("--space and --serve need --api trident")
        _count_in_memory(storm.build(lines, code=code, parallelism=parallelism), show)
        return
    with ExitStack() as stack:
        store = stack.enter_context(serving.named_or_temporary_space(space))
        server = None
        if port is not None:
            server = stack.enter_context(web.Server(port, host=host, token=token, space=store))
        topology = exactly_once.build(lines, code=code, parallelism=parallelism)
        _count_exactly_once(topology, store, server, show)


def _count_exactly_once(
    topology: "rs.trident.Topology", space: rs.Space, server: web.Server | None, show: _Show
) -> None:
    with rs.run(topology, space=space) as running:
        if server is not None:
            serving.start_serving(server, running, _ROUTE)
        interrupt = _watch(running, lambda counters: f"{counters.total('read'):,} lines")
        if interrupt or server is None:
            running.stop()
        show(running.state(exactly_once.STATE).table())
        _pass_on(interrupt)
        if server is not None:
            running.wait_until_stopped()


def _count_in_memory(totals: rs.Stream, show: _Show) -> None:
    def describe(counters: rs.Counters) -> str:
        storm.check_trustworthy(counters)
        return f"{storm.words_so_far(counters):,} words"

    with rs.run(totals.topology, collect=totals) as running:
        interrupt = _watch(running, describe)
    storm.check_trustworthy(running.counters())
    show(running.table())
    _pass_on(interrupt)


def _watch(running: "rs.Running", describe: Callable[[rs.Counters], str]) -> BaseException | None:
    """Show progress until the input ends. Gives the interrupt that cut it short, if one did."""
    try:
        with report.progress() as show:
            while not running.wait(_PROGRESS_S):
                show(describe(running.counters()))
    except (KeyboardInterrupt, SystemExit) as interrupt:
        return interrupt
    return None


def _pass_on(interrupt: BaseException | None) -> None:
    if interrupt:
        click.echo("Stopped early: these are the counts of what had been read.", err=True)
        raise interrupt
