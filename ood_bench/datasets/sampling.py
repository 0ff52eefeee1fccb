"""Which rows a training batch holds. A batch is a function of the seed and the step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ood_bench.core.devices import generator
from ood_bench.core.distributed import Shard


def balancing_weights(strata: Tensor) -> Tensor:
    """Weights under which every stratum that occurs is equally likely."""
    return 1 / strata.bincount()[strata].double()


class Sampler:
    """Gives `[replica, environment, example]` rows, and weights that sum to 1 in each environment.

    A weight of 0 marks padding: of small environments in a full batch, or to fill the last rank.
    """

    def __init__(
        self,
        environments: Sequence[Sequence[tuple[Tensor, Tensor]]],
        batch_size: int | None,
        seeds: Sequence[int],
        shard: Shard,
    ) -> None:
        """`environments[replica][environment]` is its rows and their relative probabilities."""
        self.batch_size, self.seeds = batch_size, seeds
        longest = max(len(rows) for replica in environments for rows, _ in replica)
        self.width = shard.padded(batch_size or longest)
        length = longest if batch_size else self.width
        self.rows = torch.stack(
            [
                torch.stack(
                    [F.pad(rows, (0, length - len(rows)), value=int(rows[-1])) for rows, _ in replica]
                )
                for replica in environments
            ]
        )
        probabilities = torch.stack(
            [
                torch.stack([F.pad(odds / odds.sum(), (0, length - len(odds))) for _, odds in replica])
                for replica in environments
            ]
        )
        if batch_size is None:
            self.weights = probabilities
        else:
            self.cumulative = probabilities.cumsum(2)
            self.cumulative /= self.cumulative[..., -1:].clone()
            is_real = torch.arange(self.width) < batch_size
            self.weights = (is_real.double() / batch_size).expand(*self.rows.shape[:2], -1)

    def __call__(self, step: int) -> Tensor:
        """Draws with replacement, as DomainBed does; without a batch size, every row once."""
        if self.batch_size is None:
            return self.rows
        shape = (self.rows.shape[1], self.batch_size)
        draws = [
            torch.rand(shape, dtype=torch.float64, generator=generator(seed, step, "rows"))
            for seed in self.seeds
        ]
        positions = torch.searchsorted(self.cumulative, torch.stack(draws), right=True)
        return self.rows.gather(2, F.pad(positions, (0, self.width - self.batch_size)))
