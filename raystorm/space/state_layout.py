"""How Trident's state and progress lie in a space's records.

For each topology, bucket `:trident/<topology>` holds `fence`, `committed` (a txid), one
`state/<name>` record that describes each state, and one `ranges/<txid>` for each transaction that
is sealed but not committed. Bucket `.../positions` holds `<source>/<partition>`. Where time
matters, `time` holds the watermarks and alarms, and bucket `.../times` each partition's event time.

A state's rows are in the block store (see `raystorm.state.store`), in bucket `.../blocks/<id>`, so
they stay where they are if its name changes. Bucket `.../state/<name>` holds a file sink's journal.
"""

import json
import secrets
import shlex
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from raystorm.data.folds import Fold, Measure, Part
from raystorm.space import schemas

TOPOLOGIES = ":trident"
FENCE = "fence"
COMMITTED = "committed"
STATES = "state/"
RANGES = "ranges/"
TIME = "time"
BLOCKS = "blocks/"


def topology_lock(topology: str) -> str:
    """Held by whoever runs the topology, or changes what it has stored."""
    return f"topology/{topology}"


def reset_command(location: str, topology: str, part: Literal["state", "source"], name: str) -> str:
    """What a user types to discard a state, or a source's positions."""
    return shlex.join(["raystorm", "space", "reset", location, topology, f"--{part}", name])


def main_bucket(topology: str) -> str:
    return f"{TOPOLOGIES}/{topology}"


def positions_bucket(topology: str) -> str:
    return f"{main_bucket(topology)}/positions"


def files_bucket(topology: str) -> str:
    return f"{main_bucket(topology)}/files"


def times_bucket(topology: str) -> str:
    return f"{main_bucket(topology)}/times"


def map_bucket(topology: str, state: str) -> str:
    return f":map/{topology}/{state}"


def bolts_bucket(topology: str) -> str:
    """See `raystorm.state.bolts`. Each key starts with its bolt's name."""
    return f"{main_bucket(topology)}/bolts"


def last_txid(key: str) -> int:
    """The latest transaction that has a part in a record of `state_bucket`."""
    return int(key.split("/")[1])


def state_bucket(topology: str, state: str) -> str:
    return f"{main_bucket(topology)}/{STATES}{state}"


def blocks_bucket(topology: str, state_id: str) -> str:
    return f"{main_bucket(topology)}/blocks/{state_id}"


def blocks_of_txid(txid: int) -> str:
    """Starts the names of the blocks that a transaction writes."""
    return f"{BLOCKS}{txid:016}-"


def prefix_range(prefix: str) -> tuple[str, str]:
    return prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1)


class SegmentKey(NamedTuple):
    """Names a record of a file sink's journal. They sort by task, and then by txid."""

    group: int
    last: int
    first: int
    #: How many columns it has.
    width: int

    def __str__(self) -> str:
        return f"{self.group:03}/{self.last:016}/{self.first}/{self.width}"

    @classmethod
    def parse(cls, key: str) -> Self:
        return cls(*map(int, key.split("/")))


def as_stored(fold: Fold) -> Fold:
    """What only the user's code can merge is stored as a whole value, of which the last wins."""

    def stored(part: Part) -> Part:
        return Part("last", part.codec, zero=part.zero) if part.merge == "custom" else part

    measures = {n: replace(m, parts=tuple(map(stored, m.parts))) for n, m in fold.measures.items()}
    return Fold(fold.keys, measures)


@dataclass(frozen=True)
class StateDescription:
    """Enough to read a state, or to see that new code would misread it, without the user's code."""

    #: For state in the space. None for a state that is kept elsewhere.
    fold: Fold | None
    #: For a state kept elsewhere: how it is divided, and what it stores. It cannot change.
    layout: str = ""
    #: Names its bucket of blocks. It differs after a reset.
    id: str = ""
    #: It is in the space, but is no aggregate: it is a window's, a join's or a keyed function's.
    is_shelved: bool = False

    @property
    def is_outside(self) -> bool:
        """Whether what a failed attempt wrote to it stays there."""
        return self.fold is None and not self.is_shelved

    def encode(self) -> bytes:
        described: dict[str, Any] = {"id": self.id or secrets.token_hex(8), "layout": self.layout}
        described["shelved"] = self.is_shelved
        if self.fold is not None:
            described |= {
                "keys": self.fold.keys.names,
                "partial": schemas.to_text(self.fold.partial),
                "values": schemas.to_text(self.fold.values),
                "measures": [
                    [name, measure.finish, [[part.merge, part.source] for part in measure.parts]]
                    for name, measure in self.fold.measures.items()
                ],
            }
        return json.dumps(described).encode()

    @classmethod
    def decode(cls, record: bytes) -> Self:
        described = json.loads(record)
        if "measures" not in described:
            return cls(None, described["layout"], described["id"], described["shelved"])
        partial, values = (schemas.from_text(described[k]) for k in ("partial", "values"))
        measures = {
            name: Measure(
                values.fields[name],
                tuple(
                    Part(merge, partial.fields[f"{name}.{index}"], source)
                    for index, (merge, source) in enumerate(parts)
                ),
                finish,
            )
            for name, finish, parts in described["measures"]
        }
        return cls(Fold(partial.select(described["keys"]), measures), "", described["id"])

    def continued_as(self, new: "StateDescription") -> "StateDescription | str":
        """What to store from now on or, if the new code would misread the state, why."""
        if self.fold is None or new.fold is None:
            before, after = (d.layout or "kept in the space" for d in (self, new))
            return self if before == after else f"it was {before}, and would now be {after}"
        if self.fold.keys.arrow != new.fold.keys.arrow:
            return f"its key was {self.fold.keys}, and would now be {new.fold.keys}"
        for name, measure in self.fold.measures.items():
            if name not in new.fold.measures:
                return f"it has a field {name!r}, which would be dropped"
            if _signature(measure) != _signature(new.fold.measures[name]):
                return f"its field {name!r} would have another aggregator, input field or type"
        return replace(self, fold=in_stored_order(new.fold, self.fold))


def in_stored_order(fold: Fold, stored: Fold) -> Fold:
    """The fold with the stored measures first, so that no field of a result changes its place."""
    names = dict.fromkeys([*stored.measures, *fold.measures])
    return Fold(fold.keys, {name: fold.measures[name] for name in names})


def _signature(measure: Measure) -> object:
    return measure.finish, [(part.merge, part.source, part.codec.arrow) for part in measure.parts]
