"""Sends runs, tables and workspaces to W&B. Sending again adds only what is new."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import wandb
from wandb_workspaces.workspaces import Workspace

from ood_bench.analysis.comparison import Comparison
from ood_bench.analysis.run import Run
from ood_bench.analysis.selection import RULES
from ood_bench.analysis.workspace import METHOD_KEY, bar_tables, build_workspace, tables_run_id, text_tables
from ood_bench.core.errors import UserError
from ood_bench.core.files import digest
from ood_bench.core.terminal import say, track
from ood_bench.runs.folder import RunFolder
from ood_bench.runs.wandb_keys import PRIVATE, STEP_KEY, curve_values, flat_config, run_id, summary_values

SECONDS_TO_WAIT = 60
WORKSPACE_KEY = "workspace_url"


@dataclass(frozen=True)
class Destination:
    project: str
    entity: str | None
    online: bool
    root: Path
    """The folder in whose `wandb/` the local files go."""

    @property
    def folder(self) -> Path:
        return self.root / "wandb" / f"report-{digest([self.project, self.entity])[:8]}"

    def start(self, identifier: str, **details: Any) -> wandb.Run:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.online:
            # Offline, W&B would keep a second folder for the same run.
            for earlier in self.folder.glob(f"wandb/offline-run-*-{identifier}"):
                shutil.rmtree(earlier)
        settings = wandb.Settings(
            init_timeout=SECONDS_TO_WAIT,
            finish_timeout=10 * SECONDS_TO_WAIT,
            finish_timeout_raises=True,
            silent=True,
            x_disable_stats=True,  # These would describe the upload, not the training.
            **PRIVATE,
        )
        return wandb.init(
            id=identifier,
            project=self.project,
            entity=self.entity,
            dir=self.folder,
            mode="online" if self.online else "offline",
            resume="allow" if self.online else None,
            settings=settings,
            **details,
        )

    def receipt(self, identifier: str) -> Path:
        return self.folder / f"{identifier}.written"

    def methods_held(self) -> dict[str, str | None]:
        """For each run that is there in full, the method that it is filed under."""
        if not self.online:
            return {file.stem: file.read_text(encoding="utf-8") for file in self.folder.glob("*.written")}
        runs = wandb.Api().runs(
            f"{self.entity}/{self.project}", {"state": "finished"}, per_page=200, lazy=False
        )
        return {run.id: run.config.get(METHOD_KEY) for run in runs}


def _result(run: Run) -> dict[str, Any]:
    if not run.imported:
        folder = RunFolder(run.path)
        return folder.read(folder.result_file)
    rule = RULES[run.config.selection]
    record = run.selected(rule) or {}
    chosen = {"score": record.get("test_score"), "step": record.get("step")}
    return chosen | {"metric": run.metric, "selection": rule.name, "sees_test_data": rule.sees_test_data}


def _send_run(run: Run, method: str, destination: Destination) -> None:
    identifier = run_id(run.config)
    config = flat_config(run.config) | {METHOD_KEY: method}
    with destination.start(identifier, name=run.config.folder_name, config=config) as remote:
        # Live logging, or an upload that was cut short, has sent the earlier steps.
        sent = remote.summary.get(STEP_KEY, -1)
        remote.define_metric("*", step_metric=STEP_KEY)
        for record in run.records:
            if record["step"] > sent:
                remote.log(curve_values(record, run.data))
        remote.summary.update(summary_values(_result(run)))
    if not destination.online:
        destination.receipt(identifier).write_text(method, encoding="utf-8")


def _save_workspace(workspace: Workspace, earlier_url: str | None) -> str:
    """Saves over the view of the last upload, unless it has been deleted."""
    try:
        view = Workspace.from_url(earlier_url) if earlier_url else workspace
    except ValueError:
        view = workspace
    view.name, view.sections, view.runset_settings = (
        workspace.name,
        workspace.sections,
        workspace.runset_settings,
    )
    return view.save().url


def _send_tables(comparison: Comparison, destination: Destination) -> None:
    with destination.start(
        tables_run_id(comparison), name=f"{comparison.label}: tables", job_type="report"
    ) as remote:
        tables = bar_tables(comparison) | text_tables(comparison)
        remote.log(
            {
                key: wandb.Table(list(table.header), [list(row) for row in table.rows])
                for key, table in tables.items()
            }
        )
        if destination.online:
            workspace = build_workspace(comparison, remote.entity, destination.project)
            url = remote.summary[WORKSPACE_KEY] = _save_workspace(
                workspace, remote.summary.get(WORKSPACE_KEY)
            )
            say(f"Workspace: {url}")


def _publish(comparisons: list[Comparison], destination: Destination) -> None:
    # First, because this creates the project that the next step lists.
    for comparison in comparisons:
        _send_tables(comparison, destination)
    held = destination.methods_held()
    finished = [
        (run, row.label)
        for comparison in comparisons
        for row in comparison.rows
        for runs in (*(cell.runs for cell in row.cells.values()), row.companions)
        for run in runs
        if run.status == "finished"
    ]
    new = [(run, method) for run, method in finished if held.get(run_id(run.config)) != method]
    for run, method in track(new, "Sending runs to W&B", len(new)):
        _send_run(run, method, destination)
    say(f"W&B runs: {len(new)} sent, {len(finished) - len(new)} already there.")
    if not destination.online:
        say(f"Offline, so no workspace was saved. For `wandb sync`: {destination.folder / 'wandb'}")


def publish(
    comparisons: list[Comparison], project: str, entity: str | None, mode: str | None, root: Path
) -> None:
    mode = mode or os.environ.get("WANDB_MODE", "online")
    if mode == "disabled":
        return
    online = mode == "online"
    try:
        if online:
            if not wandb.login(timeout=SECONDS_TO_WAIT, verify=True):
                raise UserError("W&B has no API key. Run `wandb login`, or use --wandb_mode offline.")
            entity = entity or os.environ.get("WANDB_ENTITY") or wandb.Api().default_entity
        _publish(comparisons, Destination(project, entity, online, root))
    except (wandb.Error, TimeoutError) as error:
        raise UserError(f"W&B: {error}") from None
