"""Long-lived worker processes on one machine, so that a sweep imports, decodes and compiles once."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import joblib
import torch

from ood_bench.core.devices import CPU, total_memory
from ood_bench.core.errors import Interrupted
from ood_bench.core.terminal import Progress, say
from ood_bench.runs.placement import Placement
from ood_bench.runs.request import Hardware, Tracking
from ood_bench.runs.worker import BUSY, DONE, NOTE, Stack, record_failure, work

BYTES_PER_CPU_WORKER = 5 * 2**30  # What ResNet-50 takes at the default batch size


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
            process = context.Process(target=work, args=(theirs, slot, tracking, threads))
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
                record_failure(
                    worker.stack,
                    f"Its process died with status {worker.process.exitcode}, perhaps out of memory.",
                )
                outcome, worker.process = DONE, None
            if outcome == NOTE:
                progress.advance(0, note=f"({note})")
                continue
            del working[pipe]
            if outcome == BUSY:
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
