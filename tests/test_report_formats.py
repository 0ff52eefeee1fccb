"""The page, LaTeX, Markdown and CSV: whole, self-contained, and with users' names as text."""

import re
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser

import pytest
from records import next_folder, report, report_rows, write_file, write_run, write_trials

from ood_bench.analysis import figures
from ood_bench.analysis.comparison import compare
from ood_bench.analysis.loading import load_runs
from ood_bench.analysis.tables import Table, to_latex

AWKWARD = '[<em class="x">&_50%|#$^~{\\b}* é λ 猫\n\x1b[0m'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [value for key, value in self.attributes if key == name]


@pytest.fixture
def awkward(tmp_path):
    names = {"dataset": AWKWARD, "domains": ("a", "=1+1", AWKWARD)}
    write_trials(tmp_path / "<em>", [0.5, 0.6], **names)
    write_trials(tmp_path / "<em>", [0.7, 0.9], algorithm=AWKWARD, **names)
    write_run(tmp_path / "failed", algorithm="@SUM(A1)", test_envs=["=1+1"], status="failed", **names)
    return tmp_path


def test_names_stay_text_in_the_page_and_its_links_lead_to_its_own_parts(awkward):
    page = Page(report(awkward, "--format", "html"))
    assert AWKWARD in page.text
    assert not page.tags.keys() & {"em", "script", "link", "img"}
    assert not page.values("src")
    assert (
        {"#data1-0-0", "#data1-2-1"} <= set(page.values("href")) <= {f"#{name}" for name in page.values("id")}
    )
    assert page.text.count("python -m ood_bench.train --config") == 4


def test_names_are_not_formulas_in_csv(awkward):
    row = report_rows(awkward)[2]
    assert (row["algorithm"], row["test_env"]) == ("'@SUM(A1)", "'=1+1")


def test_names_do_not_break_markdown_or_steer_the_terminal(awkward):
    lines = report(awkward, "--format", "markdown").split("\n\n")[1].splitlines()
    assert [len(re.findall(r"(?<!\\)\|", line)) for line in lines] == [5] * 5
    assert not re.search(r"(?<!\\)<", "".join(lines))
    assert "\x1b" not in report(awkward)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("content", ["report", "every character and many tables"])
def test_latex_compiles_as_it_is(awkward, content):
    if content == "report":
        source = report(awkward, "--format", "latex")
        assert r"\textbf{80.0 $\pm$ 10.0 (2)}" in source
    else:
        characters = Table("All", ["Character"], [[chr(code)] for code in range(0x3D0)])
        source = to_latex([characters] + [Table("", ["A"], [[1.5]] * 30)] * 40)
    (awkward / "table.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "table.tex"]
    done = subprocess.run(command, cwd=awkward, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]


def plotted(chart):
    return {
        series.label: [(x, round(score.mean, 6)) for x, score in series.points] for series in chart.series
    }


def test_learning_curves_average_the_selected_runs_of_each_domain(tmp_path):
    write_run(tmp_path / "a", [(0.6, 0.2), (0.8, 0.4)])
    write_run(tmp_path / "b", [(0.8, 0.4), (1.0, 0.8)], trial_seed=1)
    write_run(tmp_path / "loser", [(0.1, 0.9), (0.1, 0.9)], hparams_seed=1)
    charts = {
        chart.title: chart for chart in figures.learning_curves(compare(load_runs(tmp_path))[0], ("sketch",))
    }
    assert plotted(charts["sketch: test domain"]) == {"ERM": [(100, 0.3), (200, 0.6)]}
    assert plotted(charts["art: validation split"]) == {"ERM": [(100, 0.7), (200, 0.9)]}
    x, y = charts["sketch: test domain"].axes()
    assert x(100) < x(200)
    assert y(60) < y(30)


def test_page_plots_the_score_against_noise_and_penalty_weight(tmp_path):
    for noise, weight, test in [(0, 0, 0.1), (0, 10, 0.5), (0, 100, 0.7), (0.5, 100, 0.6)]:
        settings = {"noise": [0, noise, 0, 0], "hparams": {"lr": 0.1, "weight": weight}}
        write_run(next_folder(tmp_path), algorithm="InCo", test=test, **settings)
    comparisons = compare(load_runs(tmp_path))
    (weights,) = figures.weight_charts(comparisons[0])
    assert plotted(weights) == {"InCo": [(0, 0.1), (1, 0.5), (2, 0.7)]}
    assert weights.x_ticks == {0: "0", 1: "10", 2: "100"}
    (noises,) = figures.noise_charts(comparisons)["PACS"]
    assert plotted(noises)["InCo (weight=100), training-domain validation"] == [(0, 0.7), (0.5, 0.6)]
    text = Page(report(tmp_path, "--format", "html")).text
    assert "Against noise level" in text
    assert "Against penalty weight" in text


def test_page_shows_partition_diagnostics(tmp_path):
    run = write_run(tmp_path / "run", partition="Decorr", n_envs=2)
    summary = {"sizes": [300, 700], "d2": [0.25, 1.5], "d2_all": 2.75, "class_share": {"dog": [0.35, 1]}}
    write_file(run / "partition.json", {"summary": summary})
    text = " ".join(Page(report(tmp_path, "--format", "html")).text.split())
    assert "rows 300 700 d² 0.25 1.5 class dog 35% 100%" in text
    assert "2.75" in text
