"""States that users write themselves, for `partition_persist`."""

from raystorm.state.maps import Kind
from raystorm.topology.context import Context


class State:
    """Updated once for each transaction that has rows for it, in txid order.

    After a failure the last txid may come again, perhaps to a fresh copy. What the state does
    about that is its `kind`: a "transactional" one skips a txid that it has, an "opaque" one redoes
    it from the value before, and a "plain" one applies it twice.

    A state is made of *shards*, each its own copy of this object. By default a shard is a key
    group, so the number of tasks can change. With `parallelism`, a shard is a task, and the number
    is fixed for good. A state whose stream has no key has one shard.
    """

    kind: Kind = "plain"
    parallelism: int | None = None
    #: Keep its tasks on the node that started the topology, such as to use a file there.
    on_driver_node = False

    def open(self, context: Context, shard: int) -> None:
        """Load this shard. Called before anything else."""

    def begin_commit(self, txid: int) -> None:
        """The updater is about to be called."""

    def commit(self, txid: int) -> None:
        """Make the update durable. Raising has the transaction replayed."""

    def close(self) -> None:
        """Called on an orderly stop."""
