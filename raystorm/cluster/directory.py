"""Finds the topologies on a cluster by the names of their actors, which Ray keeps for us."""

import secrets

import ray

from raystorm.cluster import embedded
from raystorm.engine.host import Handle
from raystorm.errors import ClusterError

NAMESPACE = "raystorm"


def connect(address: str | None) -> None:
    """Join a Ray that is already there. One that we started would have nothing on it."""
    if not ray.is_initialized() and not embedded.joins_cluster(address):
        raise ClusterError(
            "there is no Ray cluster here. Start one with `ray start --head`, or give the address "
            "of one, as an option or in RAY_ADDRESS"
        )
    embedded.ensure_ray(address)


def new_coordinator_name(topology: str) -> str:
    # Never used twice, because the name of a dead actor is not free at once.
    return f"coordinator/{topology}/{secrets.token_hex(4)}"


def supervisor_name(topology: str) -> str:
    return f"supervisor/{topology}"


def topology_names() -> list[str]:
    return sorted({name.split("/")[1] for name in _actor_names()})


def find_coordinator(topology: str) -> Handle | None:
    names = (name for name in _actor_names() if name.startswith(f"coordinator/{topology}/"))
    return next(filter(None, map(_find, names)), None)


def find_supervisor(topology: str) -> Handle | None:
    return _find(supervisor_name(topology))


def _actor_names() -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return [
        actor["name"]
        for actor in actors
        if actor["namespace"] == NAMESPACE
        and actor["name"].startswith(("coordinator/", "supervisor/"))
    ]


def _find(name: str) -> Handle | None:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None
