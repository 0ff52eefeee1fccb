"""Splitting a batch over ranks and putting the outputs together again, with exact gradients."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        # The sum is its own adjoint. DDP's averaging then gives the gradient of one global loss.
        return _SumOverRanks.apply(gradient)


@dataclass
class Shard:
    """One rank's part of the work."""

    rank: int = 0
    world_size: int = 1

    def padded(self, length: int) -> int:
        return -(-length // self.world_size) * self.world_size

    def take(self, whole: Tensor, dim: int) -> Tensor:
        return whole if self.world_size == 1 else whole.chunk(self.world_size, dim)[self.rank]

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor if self.world_size == 1 else _SumOverRanks.apply(tensor)

    def gather(self, part: Tensor, dim: int) -> Tensor:
        """The inverse of `take`, differentiable any number of times."""
        if self.world_size == 1:
            return part
        blank = torch.zeros_like(part)
        return self.sum(torch.cat([part if r == self.rank else blank for r in range(self.world_size)], dim))
