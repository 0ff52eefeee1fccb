"""What `report --wandb_project` sends, seen by a stand-in server or written offline."""

import json
import os
import subprocess
import sys
import threading

import pytest
from records import domainbed_lines, write_run
from wandb_stand_in import StandIn

from ood_bench.analysis.loading import load_runs
from ood_bench.runs.wandb_keys import STEP_KEY, run_id

PENALTY = {"penalty": 0.25}


@pytest.fixture
def server():
    with StandIn() as stand_in:
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        yield stand_in
        stand_in.shutdown()


@pytest.fixture
def upload(tmp_path, server):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("WANDB_")} | {
        "HOME": str(tmp_path),
        "NETRC": str(tmp_path / "netrc"),
        "WANDB_BASE_URL": server.url,
        "WANDB_ERROR_REPORTING": "false",
    }

    def run(*flags, key="0" * 40):
        command = [
            sys.executable,
            "-m",
            "ood_bench.report",
            tmp_path / "runs",
            "--wandb_project",
            "bench",
            *flags,
        ]
        keyed = environment | ({"WANDB_API_KEY": key} if key else {})
        return subprocess.run(
            command,
            env=keyed,
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )

    return run


def identifier(folder):
    return run_id(load_runs(folder)[0].config)


def table(server, key):
    holder, run = next(item for item in server.runs.items() if item[0].startswith("tables-"))
    content = json.loads(server.files[f"{holder}/{run['summary'][key]['path']}"])
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def test_uploads_runs_once_and_every_panel_reads_what_was_sent(tmp_path, server, upload):
    root = tmp_path / "runs"
    erm = identifier(write_run(root / "erm", [(0.6, 0.5), (0.7, 0.6)]))
    winner = identifier(write_run(root / "a", [PENALTY] * 2, val=0.9, test=0.75, algorithm="InCo"))
    loser = identifier(write_run(root / "b", [PENALTY] * 2, val=0.8, algorithm="InCo", hparams_seed=1))
    write_run(root / "c", [PENALTY] * 2, algorithm="IRM", status="failed")
    # As a live run leaves it when its connection drops after the first evaluation.
    first = {STEP_KEY: 100, "score/test": 0.5, "_step": 0}
    server.runs[erm] |= {"history": [first], "summary": dict(first), "state": "crashed"}

    done = upload()
    assert done.returncode == 0, done.stderr
    (holder,) = set(server.runs) - {erm, winner, loser}
    assert [(line[STEP_KEY], line["score/test"]) for line in server.runs[erm]["history"]] == [
        (100, 0.5),
        (200, 0.6),
    ]
    assert server.runs[winner]["summary"]["selected/score"] == 0.75
    assert server.runs[winner]["config"]["method"]["value"] == "InCo"
    assert [(row["algorithm"], row["mean"]) for row in table(server, "scores")] == [
        ("ERM", 0.6),
        ("InCo", 0.75),
        ("IRM", None),
    ]

    (view,) = server.views.values()
    section = json.loads(view["spec"])["section"]
    shown = json.dumps(section["runSets"][0]["filters"])
    assert [name in shown for name in (holder, erm, winner, loser)] == [True, True, True, False]
    panels = [panel for part in section["panelBankConfig"]["sections"] for panel in part["panels"]]
    curves, bars, tables = (
        [panel["config"] for panel in panels if panel["viewType"] == kind]
        for kind in ("Run History Line Plot", "Vega2", "Weave")
    )
    assert len(curves) + len(bars) + len(tables) == len(panels)
    assert {"score/test", "train/penalty", "val_acc/art"} <= {curve["metrics"][0] for curve in curves}
    for curve in curves:
        assert {curve["xAxis"], *curve["metrics"]} <= set(server.runs[winner]["history"][-1])
        assert (curve["groupBy"], curve["groupArea"]) == ("method.value", "stderr")
    (bar,) = bars
    rows = table(server, bar["userQuery"]["queryFields"][0]["fields"][0]["args"][0]["value"])
    assert [row[bar["fieldSettings"]["value"]] for row in rows] == [0.6, 0.75]
    assert rows[1][bar["fieldSettings"]["label"]].startswith("InCo")
    assert len(tables) == 3
    for panel in tables:
        assert table(server, panel["panel2Config"]["exp"]["fromOp"]["inputs"]["key"]["val"])

    later = identifier(write_run(root / "d", [(0.7, 0.8)] * 2, trial_seed=1))
    assert "1 sent, 3 already there" in upload().stderr
    assert [len(server.runs[name]["history"]) for name in (erm, winner, loser, later)] == [2, 2, 2, 2]
    assert server.runs[winner]["starts"] == 1
    assert table(server, "scores")[0]["n"] == 2
    (view,) = server.views.values()
    assert later in view["spec"]


def test_offline_upload_of_imported_runs_keeps_one_folder_per_run(tmp_path, server, upload):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/results.jsonl").write_text(domainbed_lines([([0.5] * 4, [0.5] * 4)]))
    first, second = (upload("--wandb_mode", "offline", key=None) for _ in range(2))
    assert "1 sent, 0 already there" in first.stderr
    assert "0 sent, 1 already there" in second.stderr
    assert "no workspace was saved" in second.stderr
    names = [file.name for file in tmp_path.glob("runs/wandb/*/wandb/offline-run-*/*.wandb")]
    assert len(names) == 2
    assert f"run-{identifier(tmp_path / 'runs')}.wandb" in names
    assert not server.runs


def test_without_a_key_the_table_is_printed_and_the_error_is_one_message(tmp_path, upload):
    write_run(tmp_path / "runs/erm")
    done = upload(key=None)
    assert done.returncode == 2
    assert "ERM" in done.stdout
    assert "wandb login" in done.stderr
    assert "Traceback" not in done.stderr
