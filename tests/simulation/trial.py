"""One seed, from the start of its topology to the stop."""

import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from unittest.mock import patch

import raystorm as rs
from raystorm.engine.transport import credit
from raystorm.space import space as spaces
from raystorm.state import blocks, runs

from .chaos import Chaos, Violation
from .plain import PlainModel
from .store import FaultyStore
from .timed import TimedModel
from .transactional import TridentModel


@dataclass
class Trial:
    seed: int
    #: The promise that was broken, if any, and the particulars.
    broken: str | None
    details: str
    parts: list[str]
    fired: Counter
    trace: list

    def story(self):
        lines = [f"{time:9.4f}  {process!s:24} {what}" for time, process, what in self.trace]
        return "\n".join([f"seed {self.seed}: {', '.join(self.parts)}", *lines])


def run(seed):
    """Odd seeds are Trident's, and one in eight of those is about time."""
    chaos = Chaos(seed, TimedModel if seed % 16 == 5 else TridentModel if seed % 2 else PlainModel)
    model, broken, details = chaos.model, None, ""
    with ExitStack() as stack:
        stack.enter_context(patch.object(spaces, "_open_folder", lambda _: FaultyStore(chaos)))
        # Inputs are tiny, so the limits must be too, or no queue would fill and nothing compact.
        window_bytes = chaos.random.choice([1_000, 3_000, 1 << 20])
        stack.enter_context(patch.object(credit, "window_bytes", lambda *_: window_bytes))
        stack.enter_context(patch.multiple(blocks, PAGE_BYTES=30, BLOCK_BYTES=60))
        stack.enter_context(patch.multiple(runs, _RATIO=1, _OLDEST_RATIO=1))
        try:
            _run(chaos, model, rs.Space("/simulated"))
        except Violation as violation:
            broken, *particulars = violation.args
            details = ", ".join(map(str, particulars))
        except Exception:
            broken, details = "the engine does not raise", traceback.format_exc()
    return Trial(seed, broken, details, model.parts, chaos.fired, chaos.trace)


def _run(chaos, model, space):
    chaos.graph = model.build(space)
    chaos.start_coordinator()
    model.feed(space)
    chaos.run_until(lambda: chaos.has_reached(rs.Status.DRAINED), "drain")
    model.on_drained(space)
    chaos.end_run()
    model.on_stopped(space)
