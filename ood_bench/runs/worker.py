"""One process of the pool: it trains the stacks that its pipe hands it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection

import torch

from ood_bench.core.command import EXIT_RESUMABLE, explain
from ood_bench.core.errors import Interrupted, UserError
from ood_bench.core.process import tune_process
from ood_bench.core.terminal import relay_progress
from ood_bench.runs.execute import execute_stack
from ood_bench.runs.folder import Busy
from ood_bench.runs.job import Job
from ood_bench.runs.placement import Placement
from ood_bench.runs.plugins import load_plugins
from ood_bench.runs.request import Hardware, Tracking

Stack = Sequence[Job]
BUSY, DONE, NOTE = "busy", "done", "note"


def record_failure(stack: Stack, cause: str) -> None:
    for job in stack:
        if not job.folder.finished and not job.folder.failure_file.exists():
            job.folder.write_failure(cause)


def _train_distributed(job: Job, hardware: Hardware, tracking: Tracking, waits: bool) -> None:
    """Lightning starts further ranks by rerunning the command, so each such run needs its own."""
    settings = {"config": job.folder.config_file, "output_dir": job.folder.path}
    settings |= hardware.model_dump(exclude_none=True) | tracking.model_dump(exclude_none=True)
    words = [f"--{name}={value}" for name, value in settings.items()]
    with job.folder.lock("launch", waits):
        child = subprocess.Popen(
            [sys.executable, "-m", "ood_bench.train", *words],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        previous = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        log = child.communicate()[1]
        signal.signal(signal.SIGTERM, previous)
    if child.returncode in (EXIT_RESUMABLE, -signal.SIGTERM):
        raise Interrupted
    if child.returncode:
        raise UserError("\n".join(log.splitlines()[-30:]) or f"It ended with status {child.returncode}.")


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def work(pipe: Connection, hardware: Hardware, tracking: Tracking, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    relay_progress(lambda note: pipe.send((NOTE, note)))
    tune_process()
    threads = min(threads, torch.get_num_threads())  # OMP_NUM_THREADS still limits it.
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    placement = Placement.of(hardware)
    try:
        while True:
            stack, waits = pipe.recv()
            outcome = DONE
            try:
                load_plugins(stack[0].request.plugin)
                if placement.world_size > 1:
                    for job in stack:
                        _train_distributed(job, hardware, tracking, waits)
                else:
                    execute_stack(stack, placement, tracking, waits)
            except Busy:
                outcome = BUSY
            except (Interrupted, BrokenPipeError):
                return
            except Exception as error:
                explanation = explain(error)
                record_failure(stack, explanation[0] if explanation else traceback.format_exc())
            pipe.send((outcome, ""))
    except (EOFError, BrokenPipeError):
        return
