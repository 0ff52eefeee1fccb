"""Which runs train together as replicas of one network."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from math import prod

from ood_bench.algorithms import ALGORITHMS
from ood_bench.core.devices import total_memory
from ood_bench.core.files import digest
from ood_bench.core.hparams import build
from ood_bench.networks.base import STACKABLE, Architecture
from ood_bench.networks.create import is_stackable
from ood_bench.networks.mlp import hidden_widths
from ood_bench.runs.config import SEED_FIELDS
from ood_bench.runs.job import Job
from ood_bench.runs.placement import Placement

SHARE_OF_MEMORY = {"cuda": 0.6, "cpu": 0.2, "mps": 0.2}
# Past this many multiplications in a forward pass a CPU is busy, and a larger stack only delays results.
CPU_WORK_PER_STEP = 10**9
WIDEST_BACKBONE = 2048
MAX_REPLICAS = 200


def stackable_groups(jobs: Sequence[Job]) -> list[list[Job]]:
    """Jobs that differ in their seeds alone, if their network and method stack."""
    groups = defaultdict(list)
    for job in jobs:
        config = job.config
        stacks = ALGORITHMS[config.algorithm].stacks and is_stackable(
            config.network, build(Architecture, config.hparams)
        )
        stacks = stacks and not config.hparams["levelling"]  # Each seed keeps its own number of directions.
        settings = {key: value for key, value in config.identity().items() if key not in SEED_FIELDS}
        groups[digest([settings, config.data_path]) if stacks else config.key].append(job)
    return list(groups.values())


def _capacity(job: Job, placement: Placement) -> int:
    config, trial = job.config, job.load_trial()
    n_inputs = prod(trial.inputs.shape) if config.network in STACKABLE else WIDEST_BACKBONE
    hidden = hidden_widths(n_inputs, build(Architecture, config.hparams)) if config.network == "mlp" else []
    n_envs = config.n_envs or len(trial.environment_names)
    # A full batch pads every environment to the largest, which a partitioner may make most of the rows.
    largest = len(trial.training_rows) if config.partition else int(trial.environment.bincount().max())
    n_examples = n_envs * (config.hparams["batch_size"] or largest)
    n_values = n_inputs * (len(trial.labels) + n_examples) + n_examples * (3 * sum(hidden) + 32)
    capacity = SHARE_OF_MEMORY[placement.kind] * total_memory(placement.device) / (4 * n_values)
    if placement.kind == "cpu":
        n_weights = sum(map(prod, pairwise([n_inputs, *hidden, trial.task.n_outputs])))
        capacity = min(capacity, CPU_WORK_PER_STEP / (n_examples * n_weights))
    return max(1, min(int(capacity), MAX_REPLICAS))


def unfinished_stacks(jobs: Sequence[Job], placement: Placement) -> list[list[Job]]:
    """Stacks ignore which members are finished and what memory is free, so a resume makes the same ones."""
    stacks = []
    for group in stackable_groups(jobs):
        if all(job.folder.finished for job in group):
            continue
        size = len(group) if len(group) == 1 else _capacity(group[0], placement)
        n_stacks = -(-len(group) // size)
        bounds = [len(group) * index // n_stacks for index in range(n_stacks + 1)]
        stacks += [group[start:end] for start, end in pairwise(bounds)]
    return [stack for stack in stacks if not all(job.folder.finished for job in stack)]
