"""What the commands that can answer DRPC calls share."""

import raystorm as rs
from raystorm import web


def named_or_temporary_space(location: str | None) -> rs.Space:
    """Never a cluster's default space, where one run's data would be added to the next's."""
    return rs.temporary_space() if location is None else rs.Space(location)


def start_serving(server: web.Server, running: "rs.Running", route: str) -> None:
    web.announce(server.start(web.drpc_app(running)), "Serving", route)
