"""Ways to break the engine, each of which the search must notice."""

from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from raystorm.engine.acking.ack_buffer import AckBuffer
from raystorm.engine.acking.pending import Pending
from raystorm.engine.acking.saved_state import SavedState
from raystorm.engine.messages import Data
from raystorm.engine.transactions.protocol import LATEST
from raystorm.engine.transactions.shared_watermark import SharedWatermark
from raystorm.engine.transactions.watermarks import Reach
from raystorm.engine.transport.links import Transport
from raystorm.engine.transport.router import Router
from raystorm.space.transaction_log import LogWriter
from raystorm.state import store
from raystorm.state.maps import MapState, SpaceMap

from .chaos import Process
from .timed import IN_ORDER

EXACT = "state is exactly what is committed"
FENCED = "the superseded cannot write"
WHOLE_TREE = "an ack comes after the whole tree"


class Mutant(NamedTuple):
    owner: object
    attribute: str
    #: Given the original and then its arguments.
    replacement: object
    breaks: str
    #: The search starts here and takes every other seed. If it grows slow, put in the seed found.
    seed: int

    def applied(self):
        original = getattr(self.owner, self.attribute)

        def mutated(*arguments, **named):
            return self.replacement(original, *arguments, **named)

        return patch.object(self.owner, self.attribute, mutated)


def _nothing(*_, **__):
    return None


def _txid_always_new(before, state, record, txid):
    return before(state, record, txid + 1)


def _publishes_at_once(save, state, parts):
    if changes := save(state, parts):
        state.writer._write(changes)
    return []


def _unguarded(_, log, changes, durable):
    log.records.write(changes, durable=durable)


def _forgets_its_rank(take_fence, log):
    log.fence, log._restarts = None, 99
    return take_fence(log)


def _takes_repeats(open_, transport, envelope):
    sequence = envelope.sequence
    is_repeat = sequence is not None and sequence < transport._received[envelope.sender]
    return envelope.messages if is_repeat else open_(transport, envelope)


def _pushes_in(add, transport, receiver, message):
    (transport.add_first if isinstance(message, Data) else partial(add, transport))(
        receiver, message
    )


def _all_delivered(*_):
    return 0


def _credits_twice(credit, *arguments):
    credit(*arguments)
    credit(*arguments)


def _closes_the_present(closing_time, reach, latest, _):
    return closing_time(reach, latest, LATEST)


def _silence_is_enough(note, watermark, *arguments):
    note(watermark, *arguments)
    watermark._overtaken_at = LATEST


MUTANTS = {
    "txid: a map applies a replay again": Mutant(MapState, "_before", _txid_always_new, EXACT, 77),
    "fence: not on a map in the space": Mutant(SpaceMap, "guard_with", _nothing, FENCED, 463),
    "fence: not on the log": Mutant(LogWriter, "_write", _unguarded, FENCED, 43),
    "fence: anyone may take it": Mutant(LogWriter, "_take_fence", _forgets_its_rank, FENCED, 93),
    "txid: state is seen before its commit": Mutant(
        store.Store, "save", _publishes_at_once, EXACT, 25
    ),
    "fence: not on a task's state": Mutant(store, "Guard", _nothing, FENCED, 483),
    "ack: edges are not tracked": Mutant(AckBuffer, "open_edge", lambda *_: 0, WHOLE_TREE, 0),
    "ack: held rows are not tracked": Mutant(AckBuffer, "hold", _nothing, WHOLE_TREE, 2),
    "ack: failures are not reported": Mutant(AckBuffer, "fail", _nothing, WHOLE_TREE, 84),
    "ack: a death fails nothing": Mutant(Pending, "fail_all", _nothing, "no hang", 22),
    "ack: state is not saved": Mutant(
        SavedState, "save", _nothing, "state is saved before the ack", 26
    ),
    "link: repeats are taken": Mutant(Transport, "open", _takes_repeats, "no hang", 448),
    "link: the last goes first": Mutant(Transport, "add", _pushes_in, "rows keep their order", 72),
    "link: credit counts twice": Mutant(
        Router, "add_credit", _credits_twice, "queues are bounded", 312
    ),
    "time: an end closes the present": Mutant(
        Reach, "closing_time", _closes_the_present, IN_ORDER, 37
    ),
    "time: an idle writer is left out": Mutant(
        SharedWatermark, "note", _silence_is_enough, IN_ORDER, 5
    ),
    "collect: the commit does not wait": Mutant(
        Process, "undelivered", _all_delivered, "no collected row is lost", 649
    ),
    "collect: the ack does not wait": Mutant(
        Process, "undelivered", _all_delivered, "no collected row is lost", 676
    ),
}
