import pytest
import torch

from ood_bench import create_algorithm, create_datamodule
from ood_bench.papers import create_experiment, two_bit
from ood_bench.papers.experiment import published

A, FLIPS, SECOND_MOMENTS = 0.8, (0.6, 0.5), (0.2**2 + 0.01, 0.1**2 + 0.02)
POINT = torch.tensor([0.7, 0.3], dtype=torch.float64)


def test_the_objectives_are_the_papers_closed_forms():
    w1, w2 = POINT.tolist()
    q = [
        w1**2 + w2**2 + 2 * A * b * w1 * w2 + m * (w1 + w2) ** 2
        for b, m in zip(FLIPS, SECOND_MOMENTS, strict=True)
    ]
    rho = [A * w1 + b * w2 for b in FLIPS]
    risks = [(q[e] + 1) / 2 - rho[e] for e in (0, 1)]
    means = (0.2, 0.1)
    expected = {
        "IRMv1": sum((q[e] - rho[e]) ** 2 for e in (0, 1)),
        "InCo": (rho[0] - rho[1]) ** 2,
        "VREx": 4 * (risks[0] - risks[1]) ** 2,
        "IB-ERM": 2 * sum(q[e] - rho[e] ** 2 - (means[e] * (w1 + w2)) ** 2 for e in (0, 1)),
    }
    for method, penalty in expected.items():
        ours = [value.item() for value in two_bit.risk_and_penalty(POINT, method, noisy=True)]
        assert ours == pytest.approx([sum(risks), penalty], rel=1e-10)
    assert two_bit.risk_and_penalty(0 * POINT, "Fishr", noisy=True)[1].item() == pytest.approx(
        0.09**2 + 0.02**2
    )


def test_the_iga_penalty_is_that_of_the_registered_method():
    noise = {"noise_mean": [0.2, 0.1, 0, 0], "noise_variance": [0.01, 0.02, 0, 0]}
    data = create_datamodule("TwoBit", hparams=noise)
    module = create_algorithm("IGA", data).double()
    module.network.head.weight.data[0, :, 0] = POINT
    penalty = module.terms(next(iter(data.train_dataloader()))).penalty
    assert two_bit.risk_and_penalty(POINT, "IGA", noisy=True)[1].item() == pytest.approx(penalty.item() / 2)


@pytest.mark.parametrize("name", ["inco-table-1", "inco-table-5"])
def test_the_grid_gives_every_printed_digit(name):
    cells = {(cell.row, cell.column): cell for cell in create_experiment(name).cells}
    assert len(published(name)) == 40
    for key, paper in published(name).items():
        assert round(cells[key].read(), 2 if round(paper, 2) == paper else 4) == paper, key


@pytest.mark.parametrize(
    ("method", "limit"), [("InCo", (0.8 / 1.04, 0)), ("IRMv1", (0.416, 0.462)), ("VREx", (0.708, 0.183))]
)
def test_the_true_limits_are_zeros_of_the_penalty_away_from_the_origin(method, limit):
    found = two_bit.exact_path(method, True)[-1]
    assert found == pytest.approx(limit, abs=1e-3)
    assert two_bit.risk_and_penalty(torch.tensor(found, dtype=torch.float64), method, True)[1] < 1e-12


def test_irm_has_the_four_zeros_of_the_papers_appendix():
    first, second = 1 / (2 * A), (1 / 2 - 1 / (4 * A**2)) ** 0.5
    expected = [(0, 0), (A, 0), (first, second), (first, -second)]
    assert two_bit.zeros_of_irm() == [pytest.approx(zero, abs=1e-4) for zero in expected]
