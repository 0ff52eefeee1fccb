"""W&B, as a view of the local records. It never prompts, and its failure never costs a run."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, Literal

from ood_bench.core.terminal import say
from ood_bench.runs.folder import Record
from ood_bench.runs.job import Job
from ood_bench.runs.request import Tracking
from ood_bench.runs.wandb_keys import PRIVATE, STEP_KEY, curve_values, flat_config, run_id, summary_values

SECONDS_TO_WAIT = 30


def _mean_over_seeds(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    shared = {key: value for key, value in rows[0].items() if all(key in row for row in rows)}
    return {
        key: fmean(row[key] for row in rows) if isinstance(value, float) else value
        for key, value in shared.items()
    }


class Tracker:
    """One W&B run per stack. A stack of several seeds logs their means."""

    def __init__(self, jobs: Sequence[Job], tracking: Tracking) -> None:
        self.jobs = jobs
        self._logger: Any = None
        self.entity, _, self.project = (tracking.wandb_project or "ood_bench").rpartition("/")
        mode = tracking.wandb_mode or ("online" if tracking.wandb_project else "offline")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if mode == "online":
            with self._guard("W&B is out of reach, so this run is logged offline"):
                self._start("online")
        if mode != "disabled" and self._logger is None:
            with self._guard():
                self._start("offline")

    @contextmanager
    def _guard(self, consequence: str = "W&B failed, so only the local records are kept") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._logger = None
            say(f"{consequence}: {next(iter(str(error).splitlines()), type(error).__name__)}")

    def _start(self, mode: Literal["online", "offline"]) -> None:
        import wandb
        from lightning.pytorch.loggers import WandbLogger

        first = self.jobs[0]
        settings = wandb.Settings(
            silent=mode == "offline",
            quiet=True,
            init_timeout=SECONDS_TO_WAIT,
            finish_timeout=SECONDS_TO_WAIT,
            **PRIVATE,
        )
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            raise RuntimeError("no API key; run `wandb login` or set WANDB_API_KEY")
        stacked = f"-x{len(self.jobs)}" * (len(self.jobs) > 1)
        run = wandb.init(
            name=first.config.folder_name + stacked,
            id=run_id(first.config) + stacked,
            dir=first.folder.path,
            project=self.project,
            entity=self.entity or None,
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            config=flat_config(first.config) | {"n_seeds": len(self.jobs)},
            settings=settings,
        )
        run.define_metric("*", step_metric=STEP_KEY)
        self._logger = WandbLogger(experiment=run)

    def log(self, records: Sequence[Record]) -> None:
        if self._logger is not None:
            with self._guard():
                values = _mean_over_seeds([curve_values(record, self.jobs[0].data) for record in records])
                self._logger.log_metrics(values, step=records[0]["step"])

    def close(self) -> None:
        if self._logger is not None:
            with self._guard():
                results = [
                    job.folder.read(job.folder.result_file) for job in self.jobs if job.folder.finished
                ]
                if results:
                    self._logger.experiment.summary.update(
                        _mean_over_seeds([summary_values(each) for each in results])
                    )
                self._logger.experiment.finish(exit_code=int(len(results) < len(self.jobs)))
