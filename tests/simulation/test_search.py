"""A short search, and proof that it reaches the faults, can fail, and repeats."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from . import trial
from .mutants import MUTANTS

SEEDS = range(300)
#: Seeds that once found a fault. A change to the engine's messages gives a seed another meaning,
#: so such a fault gets a test of its own too.
REGRESSIONS = [904, 969, 1695, 18690, 19223, 22458]

DEATHS = "crash", "crash of another", "power cut", "superseded"
NETWORK = "lost", "late", "repeated"
STORE = "outage", "late write"
ROLES = "coordinator", "task"
WRITES = "ranges", "state", "a commit", "a fence"
#: One of these faults must strike at each of these places.
MUST_STRIKE = {
    DEATHS: [
        *WRITES,
        "Open",
        "Seal",
        "Prepared",
        "Commit",
        "Written",
        "Acks",
        "Settled",
        "Barrier",
    ],
    NETWORK: ["Data", "EndMarker", "Credit", "Acks", "RoutingTable"],
    STORE: ["will write", "has written", *WRITES],
    **{(fault,): ROLES for fault in (*DEATHS, *NETWORK, *STORE, "stall", "rebalance", "stop")},
}
MUST_OCCUR = [
    *("Broker", "Log", "Rows", "Batches", "Holding", "Tally", "Picky", "fan-in", "diamond"),
    *("opaque source", "transactional source", "batch spout", "empty transaction", "join"),
    *("state in the space", "opaque map", "transactional map", "opaque own", "dead letters"),
    *("window", "collected", "answered call", "rerun", "idle writers", "window of windows"),
]


@pytest.fixture(scope="module")
def trials():
    return [trial.run(seed) for seed in (*SEEDS, *REGRESSIONS)]


def test_every_promise_is_kept(trials):
    assert [(each.seed, each.broken, each.details) for each in trials if each.broken] == []


def test_the_search_is_not_vacuous(trials):
    fired = sum((each.fired for each in trials), Counter())
    missed = [
        (faults, place)
        for faults, places in MUST_STRIKE.items()
        for place in places
        if not any(kind in faults and f" {place} " in f" {role} {at} " for kind, role, at in fired)
    ]
    assert missed == []
    assert set(MUST_OCCUR) - {part for each in trials for part in each.parts} == set()


@pytest.mark.parametrize("name", MUTANTS)
def test_a_broken_engine_is_caught(name):
    mutant = MUTANTS[name]
    with mutant.applied():
        seeds = range(mutant.seed, mutant.seed + 6_000, 2)
        seed = next((each for each in seeds if trial.run(each).broken == mutant.breaks), None)
    assert seed is not None
    assert not trial.run(seed).broken
    print(f"caught by seed {seed}")


def test_a_seed_replays_exactly_in_a_fresh_process(trials):
    longest = sorted(trials, key=lambda each: len(each.trace))[-6:]
    code = "import sys; from simulation import trial\n"
    code += "for seed in sys.argv[1:]: print(trial.run(int(seed)).story())"
    replayed = subprocess.check_output(
        [sys.executable, "-c", code, *(str(each.seed) for each in longest)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        text=True,
    )
    assert replayed.splitlines() == "\n".join(each.story() for each in longest).splitlines()
