"""Live W&B logging, offline only."""

import json
from unittest.mock import patch

import pytest
import wandb
from lightning.pytorch.loggers import WandbLogger
from support import TOY, read_records, train


@pytest.fixture(autouse=True)
def no_credentials(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    yield
    wandb.teardown()


def test_by_default_an_offline_run_holds_the_curves_config_and_selected_score(tmp_path):
    runs = []
    finish = wandb.Run.finish

    def keep(run, **options):
        runs.append((dict(run.config), json.loads(json.dumps(dict(run.summary), default=dict))))
        finish(run, **options)

    with patch.object(wandb.Run, "finish", keep):
        result = train(tmp_path, algorithm="InCo", wandb_mode=None, **TOY)
    ((config, summary),) = runs
    last = read_records(tmp_path)[-1]
    assert (config["algorithm"], config["test_env"]) == ("InCo", "west")
    assert (summary["selected/score"], summary["trainer/global_step"]) == (result["score"], 6)
    assert (summary["train/penalty"], summary["env_risk/east"]) == (last["penalty"], last["env_risk"]["east"])
    assert (summary["val_acc/north"], summary["speed/examples_per_second"]) == (
        last["env0_out_acc"],
        last["examples_per_second"],
    )
    assert len(list(tmp_path.glob("wandb/offline-run-*/*.wandb"))) == 1


def test_a_named_project_without_a_key_never_prompts_and_logs_offline(tmp_path, capsys):
    with patch("sys.stdin.isatty", return_value=True), patch("builtins.input", side_effect=AssertionError):
        assert train(tmp_path, wandb_project="lab/ood", wandb_mode=None, **TOY)
    assert "logged offline: no API key" in capsys.readouterr().err
    assert list(tmp_path.glob("wandb/offline-run-*"))


@pytest.mark.parametrize(
    "broken", [(wandb, "init"), (WandbLogger, "log_metrics"), (wandb.Run, "finish")], ids=lambda pair: pair[1]
)
def test_a_wandb_failure_never_costs_the_run(broken, tmp_path, capsys):
    with patch.object(*broken, side_effect=RuntimeError("gone")):
        assert train(tmp_path, wandb_mode="offline", **TOY)
    assert capsys.readouterr().err.count("only the local records are kept: gone") == 1
