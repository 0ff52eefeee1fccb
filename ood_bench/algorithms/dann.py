"""Domain-adversarial training."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from ood_bench.algorithms.module import Algorithm, Terms
from ood_bench.algorithms.penalty import Penalty, register_penalty
from ood_bench.core.hparams import log_uniform, search
from ood_bench.core.tasks import MultiClass
from ood_bench.datasets.batch import Batch
from ood_bench.networks.base import Architecture
from ood_bench.networks.mlp import MLP


def reverse_gradient(values: Tensor) -> Tensor:
    return 2 * values.detach() - values


class Adversarial(Algorithm):
    penalty: "DANN"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        width = self.network.head.weight.shape[1 if self.network.learns_features else 2]
        hidden = [self.penalty.adversary_width] * 2
        self.adversary = MLP(width, hidden, self.n_environments, Architecture(), self.seeds, "adversary")

    def terms(self, batch: Batch) -> Terms:
        features, logits = self.forward_batch(batch)
        representation = self.exact(features) if self.network.learns_features else logits
        guesses = self.exact(self.adversary(reverse_gradient(representation).flatten(1, 2))[1])
        truth = torch.arange(self.n_environments, device=self.device)[:, None].expand_as(batch.labels)
        losses = MultiClass(self.n_environments).loss(guesses.unflatten(1, truth.shape[1:]), truth)
        penalty = (losses * self.exact(batch.weights)).sum(2).mean(1)
        return self.apply_penalty(batch, features, logits)._replace(penalty=penalty)


@register_penalty("DANN")
@dataclass
class DANN(Penalty):
    """An adversary guesses the environment from the features, which learn to foil it (Ganin et al., 2016)."""

    weight: NonNegativeFloat = search(0.1, log_uniform(1e-2, 1e1))
    adversary_width: PositiveInt = 256

    module = Adversarial
