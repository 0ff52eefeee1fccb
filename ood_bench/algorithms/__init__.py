"""Methods: the LightningModule, then one file per penalty."""

from ood_bench.core.registry import Registry

ALGORITHMS = Registry("algorithm", __name__)
