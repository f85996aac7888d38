"""Finds the Ray that is already there, or starts a private one that stays on this machine."""

import atexit
import importlib
import logging
import os
import secrets
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import ray
from ray._private import auto_init_hook, ray_constants, services, utils, worker

from raystorm.cluster import reaper
from raystorm.errors import ClusterError

_KNOCK_S = 10.0

_lock = threading.Lock()
_private_home: Path | None = None
_reaper: "subprocess.Popen[str] | None" = None
_starting: "Future[None] | None" = None


def is_embedded() -> bool:
    """Whether this process started the Ray that it is connected to."""
    return _private_home is not None and bool(ray.is_initialized())


def cores() -> int:
    """How many this machine has or, in a container, may use."""
    return max(int(utils.get_num_cpus(override_docker_cpu_warning=True, truncate=False)), 1)


def joins_cluster(address: str | None = None) -> bool:
    """Whether a topology would run on a Ray that outlives this process."""
    if ray.is_initialized():
        return worker._global_node is None or not worker._global_node.is_head()
    return _cluster_address(address) is not None


def _cluster_address(address: str | None) -> str | None:
    address = address or os.environ.get("RAY_ADDRESS") or _started_by_hand()
    return None if address == "local" else address


def ensure_ray(address: str | None = None) -> None:
    """Connect once for each process. An embedded Ray lasts until the process ends."""
    with _lock:
        _await_start()
        if ray.is_initialized():
            return
        _forget_embedded()
        # Ray prints reports of dead workers to standard output, whatever `log_to_driver` is.
        worker._worker_logs_enabled = False
        # Otherwise a call after a shutdown would start a new Ray, open to the network.
        auto_init_hook.enable_auto_connect = False
        # Ray's shutdown would import this. Defining a dataclass then makes Python forget a Ctrl-C,
        # and exit with 1 and not by the signal.
        importlib.import_module("ray.dag.compiled_dag_node")
        if address := _cluster_address(address):
            _join(address)
        else:
            _start_embedded()


def _join(address: str) -> None:
    if "://" in address:
        raise ClusterError(
            "a cluster's address is HOST:PORT, as `ray start` prints it, and not a URL. From "
            "outside the cluster, use `ray job submit`"
        )
    try:
        # Checked first, since Ray retries a dead address for minutes.
        host, _, port = services.canonicalize_bootstrap_address(address).rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise ClusterError(f"cannot reach the Ray cluster at {address!r}: {error}") from None


def _start_embedded() -> None:
    global _starting  # noqa: PLW0603 - Ray itself is one to a process
    atexit.register(_stop_embedded)
    _starting = Future()
    threading.Thread(target=_keep_ray, args=(_starting,), name="embedded-ray", daemon=True).start()
    _await_start()
    _starting.result()


def _await_start() -> None:
    # In pieces, because on Windows a blocked lock does not hear Ctrl-C.
    while _starting is not None and not _starting.done():
        wait([_starting], timeout=0.2)


def _keep_ray(started: "Future[None]") -> None:
    """Ray gets a thread that never ends.

    On Linux its processes die with the thread that started them, and an interrupt in the middle of
    `ray.init` would leave them half started.
    """
    try:
        _init_private_ray()
    except BaseException as error:
        started.set_exception(error)
    else:
        started.set_result(None)
        threading.Event().wait()


def _started_by_hand() -> str | None:
    """The address of a live `ray start` on this machine."""
    address: str | None = utils.read_ray_address()
    return address if address and address in services.find_gcs_addresses() else None


def _init_private_ray() -> None:
    global _private_home  # noqa: PLW0603
    # Socket paths are limited to about 100 bytes, which macOS's temporary folder would exceed.
    home = Path(tempfile.mkdtemp(prefix="rs-", dir="/tmp" if os.name == "posix" else None))
    _private_home = home
    # Unless this file is in its home folder, a Ray head asks the cloud metadata address which
    # cloud it is on, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "token").write_text(secrets.token_hex(32))
    settings = {
        "HOME": str(home),
        "USERPROFILE": str(home),
        # Moving the home folder must not hide `pip install --user` packages from the workers.
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray runs workers at nice 15, where any busy neighbour would starve a stream.
        "RAY_worker_niceness": "0",
        # With no dashboard nobody reads these, and gathering them keeps every idle actor busy.
        "RAY_enable_metrics_collection": "0",
        "RAY_event_stats": "0",
        "RAY_task_events_report_interval_ms": "0",
        # Ray frees objects once a second, so each large batch would be put in untouched memory.
        "RAY_free_objects_period_milliseconds": "0",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    }
    # These two are read when Ray is imported. The first makes every listener bind to loopback.
    # The second stops Ray from uploading and reinstalling the working directory under `uv run`.
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    with _environment(settings), _own_sessions():
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(home),
        )
    _start_reaper(home)


def _start_reaper(home: Path) -> None:
    global _reaper  # noqa: PLW0603
    started = worker._global_node.all_processes
    (raylet,) = started[ray_constants.PROCESS_TYPE_RAYLET]
    servers = [info.process.pid for infos in started.values() for info in infos]
    children = psutil.Process(raylet.process.pid).children()
    agents = [child.pid for child in children if _is_agent(child)]
    _reaper = subprocess.Popen(
        [sys.executable, "-I", "-S", reaper.__file__, str(home)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )
    print(*servers, *agents, file=_reaper.stdin, flush=True)


def _is_agent(process: psutil.Process) -> bool:
    """Agents last as long as Ray does. Workers come and go, so their ids may pass to others."""
    try:
        command = " ".join(process.cmdline())
    except psutil.Error:
        return False
    return any(mark in command for mark in ("Agent", "agent.py", f"agent{os.sep}main.py"))


def _stop_embedded() -> None:
    _await_start()
    if is_embedded():
        ray.shutdown(wait_for_processes=True)
    _forget_embedded()


def _forget_embedded() -> None:
    global _private_home, _reaper  # noqa: PLW0603
    if _reaper is not None:
        with _reaper:
            _reaper.kill()
        _reaper = None
    if _private_home is not None:
        shutil.rmtree(_private_home, ignore_errors=True)
        _private_home = None


@contextmanager
def _own_sessions() -> Iterator[None]:
    """Keep Ray out of our process group, or a SIGTERM to the group would end it before a drain."""
    popen = services.ConsolePopen
    services.ConsolePopen = partial(popen, start_new_session=True)
    try:
        yield
    finally:
        services.ConsolePopen = popen


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
