"""Count the rows of each key in windows of event time.

FILE has a JSON object on each line, such as {"key": "a", "time": 1700000000.5}, with the key as
text and the time in seconds since the epoch. Each window is printed as a JSON line when it closes.
"""

import argparse
import json
import math
import os
import sys

import raystorm as rs
from raystorm import trident


def build(path, window, lag_s, parallelism=1):
    app = trident.Topology("windows", parallelism=parallelism)
    rows = app.stream(rs.JsonLinesFiles(path, emits={"key": str, "time": float}))
    # A file's times need have nothing to do with the clock.
    events = rows.event_time("time", lag_s=lag_s, max_future_s=math.inf)
    # Late rows are still in the file. If no step read them, they would be kept as dead letters.
    events.late.project("key")
    return events.group_by("key").window(window).aggregate(count=trident.Count())


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE")
    kinds = parser.add_mutually_exclusive_group(required=True)
    kinds.add_argument("--tumbling", type=float, metavar="S")
    kinds.add_argument("--sliding", type=float, nargs=2, metavar=("LENGTH", "SLIDE"))
    kinds.add_argument("--gap", type=float, metavar="S", help="sessions that end after this gap")
    parser.add_argument(
        "--lag",
        type=float,
        default=math.inf,
        metavar="S",
        help="leave out a row that is more than this behind; by default, wait for the whole file",
    )
    return parser.parse_args()


def window_of(arguments):
    if arguments.tumbling is not None:
        return trident.Tumbling(arguments.tumbling)
    if arguments.sliding is not None:
        return trident.Sliding(*arguments.sliding)
    return trident.Session(arguments.gap)


def main():
    arguments = parse_arguments()
    tasks = min(os.cpu_count() or 1, 4)
    counts = build(arguments.file, window_of(arguments), arguments.lag, tasks)
    with rs.run(counts.topology, collect=counts) as running:
        for batch in running.batches():
            print(*map(json.dumps, batch.to_pylist()), sep="\n", flush=True)
        running.wait()
        for counter, kind in ("late", "late row(s)"), ("future", "row(s) past the year 9999"):
            if rows := running.counters().total(counter):
                print(f"{rows} {kind} were left out", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except rs.RaystormError as error:
        sys.exit(str(error))
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
