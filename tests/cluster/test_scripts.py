"""Scripts and notebooks, each with a Ray of its own: signals, output, and what is left behind."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

ENDLESS = """
import itertools, logging, sys, time
import raystorm as rs

class Numbers(rs.Spout):
    emits = {"n": int}
    emitted = acked = 0
    def next_tuple(self):
        self.emitted += 1
        self.emit(self.emitted, id=self.emitted)
    def ack(self, id):
        self.acked += 1
    def close(self):
        print("closed with", self.emitted - self.acked, "pending")

def slow(row):
    time.sleep(0.002)
    if row.n == 100:
        logging.getLogger("mine").warning("a warning")
        print("under way")

topology = rs.Topology("endless")
topology.spout(Numbers()).bolt(slow)
"""
DRAINED = "under way\nclosed with 0 pending\n"
WARNING = "WARNING slow[0] mine: a warning\n"


class Family:
    """The processes that descend from one script, known by a mark in their environment."""

    def __init__(self, folder):
        self.folder = folder
        self.mark = uuid.uuid4().hex
        # With this in its home folder, a Ray that a script starts asks no outside address.
        self.keep_local = folder / "ray_bootstrap_config.yaml"
        self.keep_local.write_text("{}")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "AWS_"))}
        # SPT_NOENV keeps Ray's workers from overwriting their environment with their titles.
        self.environment = inherited | {
            "HOME": str(folder),
            "RAY_ADDRESS": "local",
            "SPT_NOENV": "1",
            "RAYSTORM_TEST_FAMILY": self.mark,
        }

    def start(self, script, *prefix):
        path = self.folder / "script.py"
        path.write_text(textwrap.dedent(script))
        return subprocess.Popen(
            [*prefix, sys.executable, "-u", path],
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def members(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if self.mark in (p.info["environ"] or {}).values()]

    def ray_folder(self):
        homes = {Path(p.info["environ"]["HOME"]) for p in self.members()} - {self.folder}
        (home,) = homes
        return home


@pytest.fixture
def family(tmp_path):
    family = Family(tmp_path)
    yield family
    for process in family.members():
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(
    ("send", "number", "ending"),
    [
        (os.killpg, signal.SIGINT, "with rs.run(topology) as running:\n    running.wait()"),
        (os.kill, signal.SIGINT, "rs.run(topology)\ntime.sleep(100)"),
        (os.kill, signal.SIGTERM, "rs.run(topology).wait()"),
        (os.killpg, signal.SIGTERM, "rs.run(topology).wait()"),
    ],
    ids=["Ctrl-C to the group", "Ctrl-C outside a wait", "SIGTERM", "SIGTERM to the group"],
)
def test_a_signal_drains_and_leaves_nothing(family, send, number, ending, eventually):
    script = family.start(ENDLESS + ending)
    first_line = script.stdout.readline()
    folder = family.ray_folder()
    send(script.pid, number)
    out, err = script.communicate(timeout=30)
    assert first_line + out == DRAINED
    assert script.returncode == (-number if number == signal.SIGINT else 128 + number)
    assert err.partition("Traceback")[0] == WARNING
    assert not folder.exists()
    eventually(lambda: not family.members(), timeout_s=10)


@pytest.mark.parametrize(
    ("send", "number", "awaited"),
    [
        (os.killpg, signal.SIGINT, "gcs_server"),
        (os.kill, signal.SIGTERM, "raylet"),
        (os.killpg, signal.SIGINT, "ray::"),
    ],
)
def test_a_signal_during_start_up_leaves_nothing(family, send, number, awaited, eventually):
    def has_started():
        with suppress(psutil.Error):
            return any(awaited in " ".join(p.cmdline()[:1]) for p in family.members())

    script = family.start(ENDLESS + "rs.run(topology).wait()")
    eventually(has_started)
    folder = family.ray_folder()
    send(script.pid, number)
    script.communicate(timeout=30)
    assert script.returncode != 0
    eventually(lambda: not family.members(), timeout_s=10)
    assert not folder.exists()


def test_killing_the_driver_leaves_nothing(family, eventually):
    family.environment["TMPDIR"] = str(family.folder)
    script = family.start(ENDLESS + "rs.run(topology).wait()")
    assert script.stdout.readline() == "under way\n"
    assert len(family.members()) > 5
    [space] = family.folder.glob("raystorm-space-*")
    folder = family.ray_folder()
    script.kill()
    script.communicate()
    eventually(lambda: not family.members())
    assert not folder.exists()
    assert not space.exists()


def test_ray_outlives_the_thread_that_started_it(family):
    script = family.start("""
        from concurrent.futures import ThreadPoolExecutor
        import raystorm as rs

        stream = rs.Topology("t").spout([{"n": 1}])
        for _ in range(2):
            with ThreadPoolExecutor() as threads:
                print(threads.submit(rs.collect, stream).result().to_pylist())
    """)
    assert script.communicate(timeout=60) == ("[{'n': 1}]\n" * 2, "")


def test_a_ray_that_is_already_there_is_used_and_left_running(family):
    family.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    script = family.start("""
        import ray, tempfile, raystorm as rs
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            ray.init(include_dashboard=False, resources={"mine": 1}, _temp_dir=folder)
            stream = rs.Topology("t").spout([{"n": 1}]).bolt(
                lambda row: "mine" in ray.cluster_resources(), emits={"mine": bool}
            )
            print(rs.collect(stream).to_pylist(), ray.get(ray.remote(lambda: 2).remote()))
            ray.shutdown()
    """)
    out, err = script.communicate(timeout=60)
    assert out == "[{'mine': True}] 2\n", err


#: A network with an address and a default route, whose one cable leads nowhere.
NOWHERE = """set -e
ip link set lo up
ip link add out type veth peer name dead
sysctl -qw net.ipv6.conf.out.disable_ipv6=1 net.ipv6.conf.dead.disable_ipv6=1 ||
  for end in out dead; do ip link set $end addrgenmode none; done
ip address add 192.0.2.2/24 dev out
ip link set dead up
ip link set out up
ip route add default via 192.0.2.1
exec "$@"
"""
IN_NOWHERE = ["unshare", "--map-root-user", "--net", "sh", "-c", NOWHERE, "sh"]


def test_embedded_ray_stays_on_loopback_and_needs_its_token(family):
    try:
        subprocess.run([*IN_NOWHERE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot make a network namespace here")
    family.keep_local.unlink()
    script = """
        import json, os, socket, subprocess, sys, time
        import psutil, raystorm as rs

        def packets_out():
            return psutil.net_io_counters(pernic=True)["out"].packets_sent

        stream = rs.Topology("t").spout([{"n": 1}]).bolt(lambda row: row, emits={"n": int})
        with rs.run(stream.topology) as running:
            running.wait()
            import ray
            address = ray.get_runtime_context().gcs_address
            ask = f"import ray; ray._raylet.GcsClient({address!r}).internal_kv_get(b'k', timeout=5)"
            brief = {"RAY_AUTH_MODE": "token", "RAY_py_gcs_connect_timeout_s": "1",
                     "RAY_AUTH_TOKEN": "not the token"}
            stranger = subprocess.run(
                [sys.executable, "-c", ask], env=os.environ | brief, capture_output=True, text=True
            )
            sockets = psutil.net_connections()
        seen = {
            "listening": sorted({s.laddr.ip for s in sockets if s.status == "LISTEN"}),
            "connected": sorted({s.raddr.ip for s in sockets if s.raddr}),
            "packets": packets_out(),
            "stranger": stranger.stderr,
        }
        # The counter must be able to notice: this packet dies at the end of the cable.
        socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("192.0.2.1", 9))
        time.sleep(0.1)
        print(json.dumps(seen | {"with a leak": packets_out()}))
    """
    out, err = family.start(script, *IN_NOWHERE).communicate(timeout=90)
    assert err == ""
    seen = json.loads(out)
    assert seen["listening"]
    assert {*seen["listening"], *seen["connected"]} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert seen["packets"] == 0 < seen["with a leak"]
    assert "authentication" in seen["stranger"].lower()


def test_a_notebook_defines_classes_is_interrupted_and_reruns_a_cell(family, eventually):
    manager, client = start_new_kernel(env=family.environment)

    def cell(code, interrupt_at=None):
        printed = []

        def on_output(message):
            printed.append(message["content"].get("text", ""))
            if interrupt_at and interrupt_at in printed[-1]:
                time.sleep(0.2)
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=on_output, timeout=60)
        return reply["content"].get("ename"), "".join(printed).replace(WARNING, "")

    try:
        assert cell(ENDLESS) == (None, "")
        waiting = "running = rs.run(topology); running.wait()"
        assert cell(waiting, interrupt_at="under way") == ("KeyboardInterrupt", DRAINED)
        for factor in (2, 3):
            code = f"""
                class Times(rs.Bolt):
                    emits = {{"n": int}}
                    def execute(self, row):
                        return row.n * {factor}
                topology = rs.Topology("again")
                running = rs.run(topology, collect=topology.spout([{{"n": 5}}]).bolt(Times()))
                print(*running.rows())
            """
            assert cell(textwrap.dedent(code)) == (None, f"Row(n={5 * factor})\n")
        folder = family.ray_folder()
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    eventually(lambda: not family.members())
    eventually(lambda: not folder.exists())
