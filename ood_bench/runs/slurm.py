"""A sweep as a Slurm job array. Each task runs its stacks as one machine would."""

import getpass
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from filelock import FileLock

from ood_bench.core.command import Arguments, command
from ood_bench.core.errors import UserError
from ood_bench.core.files import digest
from ood_bench.core.terminal import Progress, say
from ood_bench.runs.pool import run_locally, stop_workers
from ood_bench.runs.request import Hardware, Tracking
from ood_bench.runs.worker import Stack

MAX_ARRAY_SIZE = 1000
MAX_REQUEUES = 100
SECONDS_BETWEEN_POLLS = 5
DEFAULT_MINUTES = 240


@dataclass
class _Task:
    stacks: Sequence[Stack]
    hardware: Hardware
    tracking: Tracking

    def __call__(self) -> None:
        command(self._run)()

    def _run(self, arguments: Arguments) -> None:
        with Progress("Runs", sum(map(len, self.stacks))) as progress:
            run_locally(self.stacks, self.hardware, self.tracking, 1, progress)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this shortly before the time limit or on pre-emption, then requeues."""
        stop_workers()
        return submitit.helpers.DelayedSubmission(self)


def _queued(name: str) -> int | None:
    """How many of our tasks Slurm still has. None if it doesn't answer just now."""
    words = [
        "squeue",
        "--noheader",
        "--array",
        f"--user={getpass.getuser()}",
        f"--name={name}",
        "--format=%i",
    ]
    answer = subprocess.run(words, capture_output=True, text=True)
    return None if answer.returncode else len(answer.stdout.split())


def _unfinished(stacks: Sequence[Stack]) -> list[Stack]:
    return [stack for stack in stacks if not all(job.folder.finished for job in stack)]


def run_on_slurm(
    stacks: Sequence[Stack],
    hardware: Hardware,
    tracking: Tracking,
    workers: int | None,
    progress: Progress,
    output_dir: Path,
    settings: Mapping[str, Any],
) -> None:
    """Returns when the queue is empty. If this process ends sooner, the tasks go on."""
    name = f"ood_bench-{digest(str(output_dir.resolve()))[:8]}"
    try:
        executor = submitit.SlurmExecutor(output_dir / ".slurm", max_num_timeout=MAX_REQUEUES)
    except RuntimeError:
        raise UserError("--launcher slurm needs Slurm's commands, but srun is not on the PATH.") from None
    if not (hardware.devices == "auto" or hardware.devices.isdecimal()):
        raise UserError("On Slurm, --devices is the number of devices for each run.")
    n_devices = 1 if hardware.devices == "auto" else int(hardware.devices)
    defaults: dict[str, Any] = {"time": DEFAULT_MINUTES, "cpus_per_task": n_devices}
    if hardware.accelerator != "cpu":
        defaults |= {"gpus_per_node": n_devices, "cpus_per_task": 4 * n_devices}
    try:
        executor.update_parameters(
            **defaults | {"array_parallelism": workers or MAX_ARRAY_SIZE, **settings, "job_name": name}
        )
    except ValueError as error:
        raise UserError(f"--slurm: {error}") from None

    def follow() -> None:
        while (queued := _queued(name)) != 0:
            time.sleep(SECONDS_BETWEEN_POLLS)
            done = progress.total - sum(map(len, _unfinished(stacks)))
            progress.advance(done - progress.done, note=f"({queued} tasks in Slurm)")

    with FileLock(output_dir / ".slurm.lock"):
        if _queued(name) is None:
            raise UserError("Slurm does not answer: squeue failed.")
        # Tasks of an earlier launch finish first, so that no run is queued twice.
        follow()
        if left := _unfinished(stacks):
            tasks = [
                _Task(left[first::MAX_ARRAY_SIZE], hardware, tracking)
                for first in range(min(len(left), MAX_ARRAY_SIZE))
            ]
            try:
                submitted = executor.submit_array(tasks)
            except submitit.core.utils.FailedJobError as error:
                raise UserError(f"Slurm refused the jobs: {error}") from None
            say(f"Submitted Slurm job {submitted[0].job_id.split('_')[0]}; its logs are in {executor.folder}")
    follow()
