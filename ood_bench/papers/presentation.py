"""Results beside the paper's numbers, as tables and figures."""

from collections.abc import Sequence
from pathlib import Path

from ood_bench.analysis.tables import Table
from ood_bench.core.files import atomic
from ood_bench.papers import EXPERIMENTS
from ood_bench.papers.experiment import Experiment, Result, published

LEGEND = "Ours ± standard error (seeds) [paper]."


def flat_table(name: str, results: Sequence[Result]) -> Table:
    rows = [
        [*key, published(name).get(key), result.summary.mean, result.summary.stderr, result.summary.n]
        for result in results
        for key in [(result.cell.row, result.cell.column)]
    ]
    return Table(name, ["row", "column", "paper", "ours", "stderr", "n"], rows)


def _text(result: Result, paper: float | None, digits: int) -> str:
    mean, stderr = result.summary.mean, result.summary.stderr
    parts = ["–" if mean is None else f"{mean:z.{digits}f}"]
    parts += [] if stderr is None else [f"± {stderr:.{digits}f}"]
    parts += [f"({result.summary.n})"] if result.cell.tasks else []
    return " ".join(parts if paper is None else [*parts, f"[{paper:g}]"])


def wide_table(name: str, results: Sequence[Result], digits: int, notes: Sequence[str]) -> Table:
    texts = {
        key: _text(result, published(name).get(key), digits)
        for result in results
        for key in [(result.cell.row, result.cell.column)]
    }
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*texts, strict=True))
    body = [[row, *(texts.get((row, column)) for column in columns)] for row in rows]
    return Table(f"{name}: {EXPERIMENTS[name][1]}", ["", *columns], body, [LEGEND, *notes])


def save_figure(experiment: Experiment, results: Sequence[Result], caption: str | None, file: Path) -> None:
    from matplotlib.figure import Figure

    assert experiment.draw is not None
    figure = Figure(figsize=(6, 4), layout="constrained")
    experiment.draw(figure, results)
    if caption:
        figure.supxlabel(caption, fontsize="small", wrap=True, parse_math=False)
    with atomic(file) as staged:
        figure.savefig(staged, format="png", dpi=90)
