"""Components written against pystorm alone. The first argument names the one to run."""

import os
import sys
import time

import pystorm


class Split(pystorm.Bolt):
    def process(self, tup):
        for word in tup.values.sentence.split():
            assert isinstance(self.emit([word], need_task_ids=True), list)


class Echo(pystorm.Bolt):
    def process(self, tup):
        self.emit(list(tup.values))
        self.emit([self.storm_conf["greeting"], tup.component], stream="side", direct_task=3)
        self.report_metric("echoes", 1)


class Tally(pystorm.BatchingBolt):
    ticks_between_batches = 0

    def process_batch(self, key, tups):
        self.emit([len(tups)])


class AcksFirst(pystorm.Bolt):
    def process(self, tup):
        self.ack(tup)
        self.emit([1])


class Frail(pystorm.Bolt):
    """Does what a row says: once if the row also names a file to remember that by."""

    def process(self, tup):
        action, _, marker = tup.values[0].partition(" ")
        if not os.path.exists(marker):
            if marker:
                open(marker, "w").close()
            self.misbehave(action)
        self.emit([action])

    def fail_slowly(self, tup):
        """So that the sync which follows an error is heard by itself."""
        time.sleep(0.05)
        super().fail(tup)

    def misbehave(self, action):
        os.write(2, f"about to {action}\x1b[2J\n".encode())
        if action == "raise_slowly":
            self.fail = self.fail_slowly
        if action.startswith("raise"):
            raise ValueError("a bad row")
        if action == "die":
            os._exit(3)
        if action == "hang":
            time.sleep(60)
        if action == "babble":
            os.write(1, b"hello there\n")
        if action == "flood":
            self.emit(["x" * 100_000])
        if action == "mistype":
            self.emit([1])


class Numbers(pystorm.ReliableSpout):
    count = 0

    def next_tuple(self):
        if self.count < 5:
            self.emit([self.count], tup_id=self.count + 1)
            self.count += 1
        elif not self.unacked_tuples and self.count == 5:
            self.count += 1
            if not os.path.exists(marker := self.storm_conf["marker"]):
                open(marker, "w").close()
                raise ValueError("all were acked")


if __name__ == "__main__":
    globals()[sys.argv[1]]().run()
