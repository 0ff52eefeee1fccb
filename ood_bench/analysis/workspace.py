"""The W&B workspace of one comparison, and the tables that its panels read."""

from typing import Any

from wandb_workspaces import workspaces
from wandb_workspaces.reports import v2 as panels

from ood_bench.analysis import views
from ood_bench.analysis.cells import average
from ood_bench.analysis.comparison import Comparison
from ood_bench.analysis.run import Run
from ood_bench.analysis.tables import Table, Value
from ood_bench.core.files import digest
from ood_bench.runs.wandb_keys import STEP_KEY, curve_values, run_id

METHOD_KEY = "method"
"""The config key that holds a run's row in the tables. Curves are grouped by it."""
CURVE_SECTIONS = {
    "Scores": ("score/",),
    "Training": ("train/",),
    "Test domains": ("test_acc/", "test_mse/"),
    "Validation splits": ("val_acc/", "val_mse/"),
}
MOST_PANELS = 12


def tables_run_id(comparison: Comparison) -> str:
    """The run that holds the aggregated tables."""
    return "tables-" + digest(comparison.example.data_key)


def bar_tables(comparison: Comparison) -> dict[str, Table]:
    """For each test domain and their average, the selected score of each method."""
    tables = {}
    for index, (heading, columns) in enumerate(views.spans_of(comparison)):
        rows: list[list[Value]] = [
            [f"{row.label}: {row.rule.label}", score.mean, score.stderr, score.n]
            for row in comparison.rows
            if (score := average(row.at(columns))).n
        ]
        title = f"{heading}: selected test {comparison.metric}"
        tables[f"bars_{index}"] = Table(title, ["method", "mean", "stderr", "n"], rows)
    return {key: table for key, table in tables.items() if table.rows}


def text_tables(comparison: Comparison) -> dict[str, Table]:
    tables = {
        "scores": views.flat_table([comparison], all_metrics=True),
        "against_erm": views.baseline_table(comparison),
        "with_test_data": views.peeking_table(comparison),
    }
    return {key: table for key, table in tables.items() if table.rows}


def _curves(keys: list[str], runs: int) -> list[Any]:
    return [
        panels.LinePlot(
            title=key,
            x=STEP_KEY,
            y=[key],
            groupby=METHOD_KEY,
            groupby_aggfunc="mean",
            groupby_rangefunc="stderr",
            max_runs_to_show=runs,
        )
        for key in keys[:MOST_PANELS]
    ]


def build_workspace(comparison: Comparison, entity: str, project: str) -> workspaces.Workspace:
    """Shows the selected runs only: a mean over losing configurations is not the benchmark's number."""
    winners: list[Run] = [
        pick.run for row in comparison.rows for cell in row.cells.values() for pick in cell.winners
    ]
    logged = sorted({key for run in winners for key in curve_values(run.records[-1], run.data)})
    bars = [
        panels.CustomChart(
            query={"summaryTable": {"tableKey": key}},
            chart_name="wandb/bar/v0",
            chart_fields={"label": "method", "value": "mean"},
            chart_strings={"title": table.title},
        )
        for key, table in bar_tables(comparison).items()
    ]
    sections: dict[str, list[Any]] = {
        "Selected scores": bars,
        "Tables": [panels.WeavePanelSummaryTable(table_name=key) for key in text_tables(comparison)],
    }
    for name, prefixes in CURVE_SECTIONS.items():
        sections[name] = _curves([key for key in logged if key.startswith(prefixes)], len(winners))
    shown = [tables_run_id(comparison), *(run_id(run.config) for run in winners)]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        # W&B refuses symbols in a name, "=" and "+" among them.
        name=" ".join("".join(c if c.isalnum() or c in "().,-_" else " " for c in comparison.label).split()),
        sections=[
            workspaces.Section(name=name, panels=content, is_open=True)
            for name, content in sections.items()
            if content
        ],
        settings=workspaces.WorkspaceSettings(x_axis=STEP_KEY),
        runset_settings=workspaces.RunsetSettings(filters=[workspaces.Metric("ID").isin(shown)]),
    )
