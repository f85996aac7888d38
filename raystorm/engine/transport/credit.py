"""How much may wait on one link.

A window is limited twice. Bytes bound memory. Rows bound time: the receiver asks for about half
a second of work, so a slow bolt is sent single rows and a fast one megabytes, and a stop
never has much to drain. A message fills at most half a window, so the next travels meanwhile.
Batch code that is slow whatever its batch's size asks for more, or it would get single rows too.
"""

from raystorm.topology.graph import Edge
from raystorm.topology.groupings import Shuffle

QUEUED_WORK_S = 0.5
MIN_WINDOW_ROWS = 2
MAX_WINDOW_ROWS = 1 << 21
#: Charged for each message, so that empty rows are bounded too.
MESSAGE_OVERHEAD_BYTES = 1024

_CHANNEL_BYTES = 16 << 20


def first_window_rows(edge: Edge) -> int:
    if edge.is_combined:
        return 1 << 17
    # A shuffle must not give one task all of a short input before it is known to be slow.
    return MIN_WINDOW_ROWS if isinstance(edge.grouping, Shuffle) else 32


def window_bytes(edge: Edge, senders: int) -> int:
    # A sibling takes nothing while it works on a batch of its own, so more must be able to wait.
    total = _CHANNEL_BYTES * (3 if edge.is_internal else 1)
    return max(256 << 10, total // max(senders, 2))
