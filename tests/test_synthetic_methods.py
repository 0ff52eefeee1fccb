"""What PAIR and CIDA do beyond the tests that every method passes."""

from dataclasses import replace

import pytest
import torch
from references import pareto_programme
from safetensors.torch import load_file
from support import stop_at, train

from ood_bench.algorithms.pair import pareto_shares
from ood_bench.datasets.planar import Circle

ADAPTING = {"use_test_inputs": True, "stages": 3, "width": 8, "adversary_width": 8, "n_rows": 12, "lr": 0.01}
CIRCLE = {"dataset": "Circle", "algorithm": "CIDA", "steps": 6, "checkpoint_freq": 2}


@pytest.mark.parametrize("preference", [(1e-12, 1, 1e-8), (1, 1, 1), (1, 2, 5)])
def test_pairs_shares_solve_the_linear_programme(preference):
    random = torch.Generator().manual_seed(0)
    losses = torch.rand(60, 3, dtype=torch.float64, generator=random) + 0.05
    rows = torch.randn(60, 3, 4, dtype=torch.float64, generator=random)
    preference = torch.tensor(preference, dtype=torch.float64) / sum(preference)
    expected = [pareto_programme(*each, preference) for each in zip(losses, rows @ rows.mT, strict=True)]
    shares = pareto_shares(losses, rows @ rows.mT, preference)
    torch.testing.assert_close(shares, torch.stack(expected), rtol=0, atol=1e-6)


def weights_after(folder, hparams, **options):
    train(folder, **CIRCLE | {"hparams": ADAPTING | hparams} | options)
    return load_file(next(folder.rglob("seed_1/model.safetensors"), folder / "model.safetensors"))


@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("changed", ["inputs", "labels"])
def test_cida_reads_test_inputs_only_when_asked_and_test_labels_never(
    changed, adapts, tmp_path, monkeypatch, capsys
):
    def load_changed(self, trial_seed, test_envs):
        source = load(self, trial_seed, test_envs)
        values = getattr(source, changed).clone()
        values[source.domain > 5] = 1 - values[source.domain > 5]
        return replace(source, **{changed: values})

    load, hparams = Circle.load, {} if adapts else {"use_test_inputs": False, "stages": 1}
    before = weights_after(tmp_path / "before", hparams)
    assert ("test domains' inputs" in capsys.readouterr().err) == adapts
    monkeypatch.setattr(Circle, "load", load_changed)
    after = weights_after(tmp_path / "after", hparams)
    assert torch.equal(before["head.weight"], after["head.weight"]) != (adapts and changed == "inputs")


def test_adaptation_resumes_and_stacks(tmp_path):
    whole = weights_after(tmp_path / "whole", {}, seed=1)
    with stop_at(3, "signal"):
        weights_after(tmp_path / "broken", {}, seed=1)
    torch.testing.assert_close(weights_after(tmp_path / "broken", {}, seed=1), whole, rtol=0, atol=0)
    torch.testing.assert_close(weights_after(tmp_path / "stack", {}, n_seeds=2), whole, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("hparams", "options", "cause"),
    [
        ({"use_test_inputs": False}, {}, "need use_test_inputs"),
        ({"stages": 25}, {}, "as many test domains"),
        ({}, {"partition": "Random"}, "leave out --partition"),
    ],
)
def test_adaptation_refuses_what_it_cannot_do(hparams, options, cause, tmp_path, capsys):
    with pytest.raises(SystemExit):
        weights_after(tmp_path, hparams, **options)
    assert cause in capsys.readouterr().err
