"""Every test that takes `space` is part of the contract that each back end must meet."""

import pickle
import subprocess
import sys
import tarfile
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

import raystorm as rs


class Forwarded:
    """Pickles each call and its outcome, as a back end on another machine would need to."""

    def __init__(self, backend):
        self._backend = backend
        self.lock = backend.lock

    def __getattr__(self, name):
        def call(*args, **kwargs):
            args, kwargs = pickle.loads(pickle.dumps((args, kwargs)))
            try:
                return pickle.loads(pickle.dumps(getattr(self._backend, name)(*args, **kwargs)))
            except rs.RaystormError as error:
                raise pickle.loads(pickle.dumps(error)) from None

        return call


@pytest.fixture(params=["sqlite", "forwarded", "redis", "postgres"])
def space(request, tmp_path):
    location = tmp_path / "space"
    if request.param in ("redis", "postgres"):
        location = request.getfixturevalue(f"{request.param}_url")
    with rs.Space(location) as opened:
        if request.param == "forwarded":
            opened._backend = Forwarded(opened._backend)
        yield opened


@pytest.fixture
def embedded(tmp_path):
    with rs.Space(tmp_path / "space") as opened:
        yield opened


@pytest.fixture
def unpack(tmp_path):
    """Gives the space that the module of this name made."""

    def unpacked(name):
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
            archive.extractall(tmp_path / name, filter="data")
        return spaces.enter_context(rs.Space(tmp_path / name / "space"))

    with ExitStack() as spaces:
        yield unpacked


@pytest.fixture
def released(unpack):
    return unpack("format_1")


@pytest.fixture(params=["format_1", "format_2"])
def stored(request, unpack):
    return unpack(request.param)


@pytest.fixture
def spawn():
    """Run code in another process, where `space` is the same space."""
    started = []

    def start(space, code):
        prelude = f"import pickle, raystorm as rs\nspace = pickle.loads({pickle.dumps(space)!r})\n"
        command = [sys.executable, "-u", "-c", prelude + textwrap.dedent(code)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
