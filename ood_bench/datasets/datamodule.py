"""The LightningDataModule: one long epoch of rectangular batches, for one replica or many."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ood_bench.core.devices import CPU, send
from ood_bench.core.distributed import Shard
from ood_bench.core.errors import UserError
from ood_bench.datasets.batch import Batch, EvaluationBatch
from ood_bench.datasets.inputs import ImageInputs
from ood_bench.datasets.sampling import Sampler
from ood_bench.datasets.scores import SPLITS
from ood_bench.datasets.trial import Trial
from ood_bench.networks.base import Network
from ood_bench.networks.mlp import MLP

EVALUATION_VALUES_PER_BATCH = 2**23


class _Batches:
    """An iterable with a length. Not being a DataLoader, it gets no distributed sampler from Lightning."""

    def __init__(self, make: Callable[[], Iterator[Any]], length: int) -> None:
        self.make, self.length = make, length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return self.make()


def _stack(parts: Sequence[Tensor]) -> Tensor:
    return parts[0][None] if len(parts) == 1 else torch.stack(list(parts))


class EnvironmentDataModule(LightningDataModule):
    def __init__(self, trials: Sequence[Trial], seeds: Sequence[int], steps: int) -> None:
        super().__init__()
        self.trials, self.seeds, self.steps = trials, seeds, steps
        self.first_step = 0
        self.loading, self.task = trials[0].loading, trials[0].task
        self.device, self.shard = CPU, Shard()
        self.holds_images = isinstance(trials[0].inputs, ImageInputs)
        if self.holds_images and self.loading.batch_size is None:
            raise UserError("Image files need a batch_size; a full batch is for tables and frozen features.")

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.trials[0].inputs.shape

    @property
    def environment_names(self) -> list[str]:
        return self.trials[0].environment_names

    def setup(self, stage: str) -> None:
        if self.trainer is not None:
            self.device = self.trainer.strategy.root_device
            self.shard = Shard(self.trainer.global_rank, self.trainer.world_size)
        for trial in self.trials:
            trial.inputs.to(self.device)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # Batches are made on the device.

    def train_dataloader(self) -> _Batches:
        # After a resume by Lightning the length must stay whole, or the epoch ends early.
        return _Batches(self._training_batches, self.steps - self.first_step)

    def _training_batches(self) -> Iterator[Batch]:
        environments = [trial.environments() for trial in self.trials]
        sampler = Sampler(environments, self.loading.batch_size, self.seeds)
        sizes = torch.tensor(
            [[len(rows) for rows, _ in replica] for replica in environments], dtype=torch.float64
        )
        exact = torch.float32 if self.device.type == "mps" else torch.float64
        weights, env_share = (
            each.to(self.device, exact) for each in (sampler.weights, sizes / sizes.sum(1, True))
        )
        is_constant = self.loading.batch_size is None and not self.trials[0].inputs.varies
        first = self.first_step + (self.trainer.global_step if self.trainer else 0)
        batch, coming = None, sampler(first)
        for step in range(first, self.steps):
            if batch is not None and is_constant:
                yield replace(batch, step=step)
                continue
            rows, coming = coming, sampler(step + 1)
            replicas = list(zip(self.trials, self.seeds, rows, strict=True))
            inputs = _stack(
                [trial.inputs.drawn(part, (seed, step), self.shard) for trial, seed, part in replicas]
            )
            labels = send(_stack([trial.labels[part] for trial, _, part in replicas]), self.device)
            self.trials[0].inputs.prefetch(self.shard.take(coming[0], 1).flatten())
            batch = Batch(self._cast(inputs), labels, weights, env_share, step, self.seeds, self.shard)
            yield batch

    def _cast(self, inputs: Tensor) -> Tensor:
        """Autocast would cast a full batch again at every step."""
        precision = self.trainer.precision if self.trainer else None
        return inputs.bfloat16() if precision == "bf16-mixed" else inputs

    def val_dataloader(self) -> _Batches:
        """Each row counts once: what pads a replica's or a rank's part has weight 0."""
        if self.holds_images:
            size = 256 if self.device.type == "cuda" else 16
        else:
            size = max(1, EVALUATION_VALUES_PER_BATCH // max(256, torch.Size(self.input_shape).numel()))
            size = max(256, size // len(self.trials)) if self.device.type == "cpu" else size // 4
        parts = []
        by_kind = zip(*(trial.evaluation_rows() for trial in self.trials), strict=True)
        for of_training_domains, rows in zip((True, False), by_kind, strict=True):
            table = pad_sequence(list(rows), batch_first=True, padding_value=-1)
            table = torch.nn.functional.pad(
                table, (0, self.shard.padded(table.shape[1]) - table.shape[1]), value=-1
            )
            if table.numel():
                chunks = table.split(size * self.shard.world_size, 1)
                parts += [(self.shard.take(chunk, 1), of_training_domains) for chunk in chunks]

        def batches() -> Iterator[EvaluationBatch]:
            for index, (rows, of_training_domains) in enumerate(parts):
                if index + 1 < len(parts):
                    self.trials[0].inputs.prefetch(parts[index + 1][0][0].clamp(min=0))
                yield self._evaluation_batch(rows, of_training_domains)

        return _Batches(batches, len(parts))

    def _evaluation_batch(self, table: Tensor, of_training_domains: bool) -> EvaluationBatch:
        replicas = list(zip(self.trials, table.clamp(min=0), strict=True))
        first, augments = self.trials[0], of_training_domains and self.loading.augment_validation
        inputs = _stack(
            [
                (trial.inputs.fixed_and_augmented if augments else trial.inputs.fixed)(rows)
                for trial, rows in replicas
            ]
        )
        labels = _stack([trial.labels[rows] for trial, rows in replicas])
        weights = _stack([trial.weights[rows] for trial, rows in replicas]) * (table >= 0)
        cells = _stack([trial.cells(rows) for trial, rows in replicas])
        n_cells = len(first.roles) * len(SPLITS) * first.n_groups
        return EvaluationBatch(
            self._cast(inputs), send(labels, self.device), weights, cells, n_cells, self.shard
        )

    def summarise(self, sums: np.ndarray, model: Network) -> list[dict[str, float]]:
        """Each replica's scores, from its total weight, loss and score per cell."""
        scores = [trial.summarise(part) for trial, part in zip(self.trials, sums, strict=True)]
        if isinstance(model, MLP) and not model.hidden:
            weight = model.head.weight.detach().cpu()
            bias = (
                torch.zeros_like(weight[:, :1]) if model.head.bias is None else model.head.bias.detach().cpu()
            )
            for replica, trial in enumerate(self.trials):
                scores[replica] |= trial.inspect_linear(weight[replica], bias[replica, 0])
        return scores
