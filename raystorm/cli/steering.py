"""`raystorm activate`, `deactivate`, `rebalance` and `kill`."""

from collections.abc import Sequence

import click

import raystorm as rs

name_argument = click.argument("name", metavar="TOPOLOGY")
address_option = click.option(
    "--address", help="The Ray cluster's.  [default: RAY_ADDRESS, or the one on this machine]"
)


def _task_count(text: str) -> tuple[str, int]:
    component, _, count = text.rpartition("=")
    if not component or not count.isdecimal():
        raise ValueError(f"write COMPONENT=TASKS, as in count=4, not {text!r}")
    return component, int(count)


@click.command()
@name_argument
@address_option
def activate(name: str, address: str | None) -> None:
    """Let a topology read its input again."""
    rs.attach(name, address).activate()


@click.command()
@name_argument
@address_option
def deactivate(name: str, address: str | None) -> None:
    """Pause a topology's input. What is in flight is still processed."""
    rs.attach(name, address).deactivate()


@click.command()
@name_argument
@click.argument("tasks", metavar="[COMPONENT=TASKS]...", nargs=-1, type=_task_count)
@address_option
def rebalance(name: str, tasks: Sequence[tuple[str, int]], address: str | None) -> None:
    """Change numbers of tasks, or spread a topology over the nodes again.

    In Trident a COMPONENT is any step or state, and means the stage that it runs in.
    """
    rs.attach(name, address).rebalance(dict(tasks))


@click.command()
@name_argument
@click.option(
    "--wait",
    "timeout_s",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="How long to wait.  [default: the topology's timeout_s; with --drain, no limit]",
)
@click.option("--drain", is_flag=True, help="First close and emit every open window.")
@address_option
def kill(name: str, timeout_s: float | None, drain: bool, address: str | None) -> None:
    """Finish what is in flight, and remove a topology's actors. Its state is kept."""
    rs.attach(name, address).kill(timeout_s, drain=drain)
