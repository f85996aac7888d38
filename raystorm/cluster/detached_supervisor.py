"""The detached actor that stands in for the driver of a submitted topology.

Ray restarts it if it dies, with nothing but the space and the topology's name. The rest is in the
space, because a large constructor argument would break the restart.
"""

import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import ray
from ray.exceptions import RayActorError, RayError

from raystorm.cluster import directory, placement
from raystorm.cluster.deployment import JobSpec
from raystorm.cluster.events import Amended, News
from raystorm.cluster.supervisor import Supervisor
from raystorm.engine.messages import Status, StatusChanged
from raystorm.errors import ClusterError, RaystormError, TopologyError, TransientError
from raystorm.space.backend import Lock
from raystorm.space.errors import LockHeldError
from raystorm.space.records import Delete, Put
from raystorm.space.space import Space
from raystorm.space.state_layout import topology_lock

Result = TypeVar("Result")

_CHARTERS = ":charters"
_RETRY_S = 0.2


def save(space: Space, job_spec: JobSpec) -> None:
    """Only the holder of the topology's lock may."""
    space.records.write([Put(_CHARTERS, job_spec.name, pickle.dumps(job_spec))])


def start(space: Space, name: str, *, may_move: bool) -> None:
    """Returns once the topology runs. If it cannot, nothing of it is left.

    One that `may_move` starts again on another node if this one is lost.
    """
    try:
        keeper = _KEEPER.options(
            name=directory.keeper_name(name),
            namespace=directory.NAMESPACE,
            lifetime="detached",
            max_restarts=-1,
            **placement.on_node(placement.this_node(), soft=may_move),
        ).remote(space, name)
    except ValueError:
        raise ClusterError(f"topology {name!r} is already on this cluster") from None
    try:
        if error := ray.get(keeper.outcome_of_start.remote()):
            raise error
    except BaseException as problem:
        with suppress(RayError):
            ray.get(keeper.retire.remote())
        if isinstance(problem, RayActorError):
            raise ClusterError(f"{name!r} could not be started: {problem}") from None
        raise


class DetachedSupervisor:
    def __init__(self, space: Space, name: str) -> None:
        self._space, self._name = space, name
        self._started: Future[RaystormError | None] = Future()
        self._lock: Lock | None = None
        self._supervisor: Supervisor | None = None
        self._self = ray.get_runtime_context().current_actor
        threading.Thread(target=self._start, daemon=True).start()

    def outcome_of_start(self) -> RaystormError | None:
        return self._started.result()

    def retire(self) -> None:
        """End the topology and this actor."""
        try:
            if self._supervisor:
                self._supervisor.end()
            with self._lock or self._claim():
                self._space.records.write([Delete(_CHARTERS, self._name)])
        finally:
            ray.kill(self._self)

    def _start(self) -> None:
        is_restart = ray.get_runtime_context().was_current_actor_reconstructed
        # The lock of the keeper before this one may take a moment to lapse.
        patience = (TransientError, LockHeldError) if is_restart else ()
        try:
            self._lock = _retry(self._claim, patience)
            [record] = _retry(lambda: self._space.records.get(_CHARTERS, [self._name]), patience)
            if record is None:  # it died while retiring
                self.retire()
                return
            job_spec: JobSpec = pickle.loads(record)
            if is_restart:
                job_spec = replace(job_spec, restarts=job_spec.restarts + 1)
            self._supervisor = Supervisor(job_spec, self._hear)
            self._supervisor.start()
        except RaystormError as error:
            self._started.set_result(error)
        except Exception as error:
            self._started.set_result(TopologyError(f"its keeper could not start: {error!r}"))

    def _claim(self) -> Lock:
        return self._space.lock(topology_lock(self._name))

    def _hear(self, events: News) -> None:
        assert self._supervisor is not None
        if isinstance(events, Amended) and self._lock:
            job_spec = self._supervisor.job_spec
            _retry(lambda: save(self._space, job_spec), (TransientError,))
        elif isinstance(events, StatusChanged):
            if not self._started.done():
                self._started.set_result(events.error)
            if events.status is Status.STOPPED:
                self.retire()
            elif events.status is Status.FAILED and self._lock:
                # It stays listed with its error, while its state can be mended.
                self._lock.release()
                self._lock = None


_KEEPER = ray.remote(num_cpus=0, enable_task_events=False, max_concurrency=4)(DetachedSupervisor)


def _retry(call: Callable[[], Result], patience: tuple[type[Exception], ...]) -> Result:
    while True:
        with suppress(*patience):
            return call()
        time.sleep(_RETRY_S)
