"""Clears up after an embedded Ray whose owner was killed outright. Run as a script.

Ray's own agents would linger for a minute, and its folder for ever. The owner writes Ray's
process ids to standard input, which closes when it dies. On an orderly exit it ends this first.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

_GRACE_S = 1.0
_REMOVE_SPACES = "from raystorm.space import defaults; defaults.remove_abandoned_spaces()"


def main(folder: str) -> None:
    for pid in sys.stdin.read().split():
        with suppress(OSError):
            os.kill(int(pid), getattr(signal, "SIGKILL", signal.SIGTERM))
    time.sleep(_GRACE_S)  # the workers are dying too, and may still be writing logs
    shutil.rmtree(folder, ignore_errors=True)
    # In another process, because this one is kept small and has no packages.
    subprocess.run([sys.executable, "-P", "-c", _REMOVE_SPACES], check=False)


if __name__ == "__main__":
    main(sys.argv[1])
