"""Estimators that split training rows into environments."""

from ood_bench.core.registry import Registry

PARTITIONERS = Registry("partitioner", __name__)
