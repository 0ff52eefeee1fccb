"""Folders that DomainBed wrote."""

import pytest
from records import domainbed_lines, report, report_rows, write_run

# Training-domain validation prefers the first evaluation, the oracle takes the last.
EVALUATIONS = [([1, 1, 1, 0.7], [0.9, 0.8, 0.7, 0.1]), ([1, 1, 1, 0.6], [0.95, 0.6, 0.7, 0.9])]
LINES = domainbed_lines(EVALUATIONS)


def write(folder, text, done=True):
    folder.mkdir()
    (folder / "results.jsonl").write_text(text, newline="", encoding="utf-8")
    if done:
        (folder / "done").write_text("done")


def scores(*arguments):
    return [(row["mean"], row["n"]) for row in report_rows(*arguments)]


def test_rules_read_domainbed_s_keys_and_its_runs_stay_apart_from_ours(tmp_path):
    write(tmp_path / "a", LINES)
    write(tmp_path / "b", domainbed_lines([([1] * 4, [0.1] * 4)] * 2, hparams={"lr": 1e-4}, hparams_seed=1))
    assert scores(tmp_path, "--selection", "oracle") == [("0.6", "1")]
    write_run(tmp_path / "ours")
    assert [(row["dataset"], row["test_env"], row["mean"]) for row in report_rows(tmp_path)] == [
        ("PACS", "sketch", "0.5"),
        ("PACS (from DomainBed)", "S", "0.7"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.replace('"loss": ', '"penalty": NaN, "loss": '),
        domainbed_lines([([1] * 4, [1] * 4)] * 2) + LINES,
        LINES + LINES[:50],
    ],
    ids=["windows", "diverged penalty", "restarted", "torn last line"],
)
def test_files_as_they_occur_give_the_same_score(tmp_path, text):
    write(tmp_path / "run", text)
    assert scores(tmp_path) == [("0.7", "1")]


def test_a_run_that_stopped_early_is_a_gap(tmp_path):
    write(tmp_path / "a", domainbed_lines(EVALUATIONS, steps=5001), done=False)
    write(tmp_path / "b", domainbed_lines(EVALUATIONS, algorithm="IRM"), done=False)
    write(tmp_path / "c", domainbed_lines(EVALUATIONS, algorithm="MMD", steps=None))
    write(tmp_path / "d", domainbed_lines(EVALUATIONS, algorithm="VREx")[:-9])
    assert scores(tmp_path) == [("", "0"), ("0.7", "1"), ("0.7", "1"), ("", "0")]


def test_a_pinned_value_is_not_searched(tmp_path):
    for draw, lr in enumerate((0.1, 0.2), 1):
        lines = domainbed_lines(EVALUATIONS, hparams={"lr": lr}, hparams_seed=draw)
        write(tmp_path / str(draw), lines.replace('"hparams": null', f'"hparams": "{{\\"lr\\": {lr}}}"'))
    assert [row["algorithm"] for row in report_rows(tmp_path)] == ["ERM (lr=0.1)", "ERM (lr=0.2)"]


def test_switches_separate_rows(tmp_path):
    write(tmp_path / "run", LINES + domainbed_lines(EVALUATIONS, hparams={"resnet18": True}, hparams_seed=1))
    assert [row["algorithm"] for row in report_rows(tmp_path)] == [
        "ERM (resnet18=False)",
        "ERM (resnet18=True)",
    ]


def test_runs_on_several_data_folders_are_pooled_with_a_note(tmp_path):
    write(tmp_path / "run", LINES + domainbed_lines(EVALUATIONS, data_dir="other", trial_seed=1))
    assert "taken to hold the same data: data; other" in report(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no evaluation"),
        (domainbed_lines(EVALUATIONS, algorithm=None), "not a name"),
        ('{"step": 1}\n', "lacks 'args'"),
        ("[1]\n", "not in DomainBed's format"),
        ("{\n" + LINES, "Line 1"),
    ],
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, capsys, text, message):
    write(tmp_path / "run", text)
    with pytest.raises(SystemExit):
        report(tmp_path)
    assert message in capsys.readouterr().err
