"""Data: the LightningDataModule and its parts, then one file per dataset family."""

from ood_bench.core.registry import Registry

DATASETS = Registry("dataset", __name__)
