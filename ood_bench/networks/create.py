"""From a name to a network."""

import math
from collections.abc import Sequence

from ood_bench.core.errors import UserError
from ood_bench.networks.base import STACKABLE, Architecture, Network
from ood_bench.networks.mlp import MLP, hidden_widths


def is_stackable(name: str, architecture: Architecture) -> bool:
    return name in STACKABLE or architecture.freeze_backbone


def spell_network(name: str) -> str:
    if name.lower() in STACKABLE:
        return name.lower()
    from ood_bench.networks.backbone import full_name

    return full_name(name)


def create_network(
    name: str, input_shape: Sequence[int], n_outputs: int, architecture: Architecture, seeds: Sequence[int]
) -> Network:
    """With `freeze_backbone`, the inputs are the backbone's cached features and the network is its head."""
    if is_stackable(name, architecture):
        n_inputs = math.prod(input_shape)
        hidden = hidden_widths(n_inputs, architecture) if name == "mlp" else []
        return MLP(n_inputs, hidden, n_outputs, architecture, seeds)
    if len(seeds) > 1:
        raise UserError(f"{name} trains one seed at a time; only mlp, linear and frozen backbones stack.")
    from ood_bench.networks.backbone import ImageNetwork

    return ImageNetwork(name, tuple(input_shape), n_outputs, architecture, seeds[0])
