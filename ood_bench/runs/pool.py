"""Long-lived worker processes on one machine, so that a sweep imports, decodes and compiles once."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import joblib
import torch

from ood_bench.core.command import EXIT_RESUMABLE, explain
from ood_bench.core.devices import CPU, total_memory
from ood_bench.core.errors import Interrupted, UserError
from ood_bench.core.terminal import Progress, relay_progress, say
from ood_bench.runs.execute import execute_stack
from ood_bench.runs.folder import Busy
from ood_bench.runs.job import Job
from ood_bench.runs.placement import Placement, tune_process
from ood_bench.runs.plugins import load_plugins
from ood_bench.runs.request import Hardware, Tracking

Stack = Sequence[Job]
BYTES_PER_CPU_WORKER = 5 * 2**30  # What ResNet-50 takes at the default batch size
_BUSY, _DONE, _NOTE = "busy", "done", "note"


def _record_failure(stack: Stack, cause: str) -> None:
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


def _work(pipe: Connection, hardware: Hardware, tracking: Tracking, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    relay_progress(lambda note: pipe.send((_NOTE, note)))
    tune_process()
    threads = min(threads, torch.get_num_threads())  # OMP_NUM_THREADS still limits it.
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    placement = Placement.of(hardware)
    try:
        while True:
            stack, waits = pipe.recv()
            outcome = _DONE
            try:
                load_plugins(stack[0].request.plugin)
                if placement.world_size > 1:
                    for job in stack:
                        _train_distributed(job, hardware, tracking, waits)
                else:
                    execute_stack(stack, placement, tracking, waits)
            except Busy:
                outcome = _BUSY
            except (Interrupted, BrokenPipeError):
                return
            except Exception as error:
                explanation = explain(error)
                _record_failure(stack, explanation[0] if explanation else traceback.format_exc())
            pipe.send((outcome, ""))
    except (EOFError, BrokenPipeError):
        return


def _slots(hardware: Hardware, workers: int | None, n_stacks: int) -> tuple[list[Hardware], int]:
    """The hardware of each worker, and the threads of each process."""
    placement = Placement.of(hardware)
    # joblib's count respects a container's quota.
    cores = min(joblib.cpu_count(), int(os.environ.get("SLURM_CPUS_PER_TASK", sys.maxsize)))
    processes = min(cores, total_memory(CPU) // BYTES_PER_CPU_WORKER)
    size = placement.world_size
    choices = [hardware]
    if placement.kind == "cuda" and (hardware.devices == "auto" or hardware.devices.isdecimal()):
        groups = [
            list(range(first, first + size)) for first in range(0, torch.cuda.device_count() - size + 1, size)
        ]
        choices = [hardware.model_copy(update={"devices": str(group)}) for group in groups]
    count = min(n_stacks, workers or (max(1, processes // size) if placement.kind == "cpu" else len(choices)))
    return [choices[index % len(choices)] for index in range(count)], max(1, cores // (count * size))


@dataclass
class _Worker:
    process: Any
    hardware: Hardware
    stack: Stack


def _raise_interrupted(*_: object) -> None:
    raise Interrupted("Stopped.")


def stop_workers() -> None:
    """Each saves its run first."""
    for process in multiprocessing.active_children():
        process.terminate()
    for process in multiprocessing.active_children():
        process.join()


def run_locally(
    stacks: Sequence[Stack], hardware: Hardware, tracking: Tracking, workers: int | None, progress: Progress
) -> None:
    """A run that fails leaves its failure.txt; the others go on."""
    slots, threads = _slots(hardware, workers, len(stacks))
    context = multiprocessing.get_context("spawn")
    queue = deque((stack, False) for stack in stacks)
    working: dict[Any, _Worker] = {}

    def hand_out(slot: Hardware, pipe: Any = None, process: Any = None) -> None:
        if not queue:
            return
        if process is None:
            pipe, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, slot, tracking, threads))
            process.start()
            theirs.close()
        stack, waits = queue.popleft()
        working[pipe] = _Worker(process, slot, stack)
        pipe.send((stack, waits))

    previous = signal.signal(signal.SIGTERM, _raise_interrupted)
    try:
        for slot in slots:
            hand_out(slot)
        while working:
            pipe: Any = wait(list(working))[0]
            worker = working[pipe]
            try:
                outcome, note = pipe.recv()
            except (EOFError, ConnectionResetError):
                worker.process.join()
                if worker.process.exitcode in (0, -signal.SIGTERM):
                    raise Interrupted("Stopped.") from None
                _record_failure(
                    worker.stack,
                    f"Its process died with status {worker.process.exitcode}, perhaps out of memory.",
                )
                outcome, worker.process = _DONE, None
            if outcome == _NOTE:
                progress.advance(0, note=f"({note})")
                continue
            del working[pipe]
            if outcome == _BUSY:
                # Another launch has it. Come back last, and then wait to see it through.
                queue.append((worker.stack, True))
            else:
                progress.advance(len(worker.stack))
                for job in worker.stack:
                    if not job.folder.finished:
                        say(f"Failed: {job.folder.path.name}")
            hand_out(worker.hardware, pipe, worker.process)
    finally:
        stop_workers()
        signal.signal(signal.SIGTERM, previous)
