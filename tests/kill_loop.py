"""Kills a command at random moments until it has been killed 50 times, finishing it whenever it can.

Forking after the imports makes every kill land in the work itself: decoding, features, partitioning,
training, checkpoints or records. Prints the folders that it finished.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from support import train

import ood_bench.networks.backbone
import ood_bench.partitioners.decorr
import ood_bench.runs.execute  # noqa: F401

N_KILLS = 50


def attempt(folder, options, seconds):
    """Whether it was killed."""
    if not (child := os.fork()):
        os.environ["OOD_BENCH_CACHE"] = f"{folder}-cache"
        sys.stdout = sys.stderr
        train(folder, **options)
        os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


if __name__ == "__main__":
    root, options, moments = Path(sys.argv[1]), json.loads(sys.argv[2]), random.Random(0)
    started = time.monotonic()
    attempt(root / "whole", options, None)
    duration, kills, number = time.monotonic() - started, 0, 0
    while kills < N_KILLS:
        number += 1
        while attempt(
            root / f"killed{number}", options, moments.uniform(0, 0.6 * duration) if kills < N_KILLS else None
        ):
            kills += 1
        print(root / f"killed{number}", flush=True)
