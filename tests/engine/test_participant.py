from types import SimpleNamespace

from raystorm.engine.transactions.participant import Participant
from raystorm.engine.transactions.protocol import Begin, Prepared, Transaction


def test_a_step_that_finishes_before_its_attempt_is_announced_still_counts():
    told, transaction = [], Transaction(txid=1, attempt=2)
    participant = Participant(SimpleNamespace(tell_coordinator=told.append), 2, 0)
    participant.hold(transaction, 10)
    participant.step_finished(transaction, runs_at_commit=False)
    participant.on_message(Begin(2, b"", {}, {}))
    participant.step_finished(transaction, runs_at_commit=False)
    assert told == [Prepared(transaction, 10)]
