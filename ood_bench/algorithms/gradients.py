"""The base of methods that work on the gradients of the network's parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ood_bench.algorithms.module import Algorithm
from ood_bench.datasets.batch import Batch


class GradientAlgorithm(Algorithm):
    """Gradients here are those of the global batch, the same on every rank."""

    compiles = False

    @property
    def weights(self) -> list[Tensor]:
        return list(self.network.parameters())

    def gradient(self, batch: Batch, losses: Tensor, differentiable: bool = False) -> list[Tensor]:
        """Of each replica's loss. Replicas share no parameter, so one backward pass serves all."""
        with torch.autocast(self.device.type, enabled=False):
            parts = torch.autograd.grad(
                losses.sum(), self.weights, retain_graph=True, create_graph=differentiable
            )
        if batch.shard.world_size == 1:
            return list(parts)
        mean = batch.shard.sum(self.flatten(parts)) / batch.shard.world_size
        pieces = mean.split([part.numel() // len(mean) for part in parts], 1)
        return [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]

    def with_gradient(self, values: Tensor, gradient: Sequence[Tensor]) -> Tensor:
        """`values`, but with this gradient, so that the optimiser and DDP need no special case."""
        pairs = zip(self.weights, gradient, strict=True)
        product = sum((weight * part.detach()).reshape(len(values), -1).sum(1) for weight, part in pairs)
        return values.detach() + (product - torch.as_tensor(product).detach())
