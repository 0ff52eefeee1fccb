"""A small dataset with unequal environments and a penalty, registered as a user would."""

from dataclasses import dataclass

import torch

from ood_bench import Dataset, Penalty, Source, register_dataset, register_penalty


@register_dataset("Toy")
@dataclass
class Toy(Dataset):
    n_classes: int = 3
    scale: int = 5

    tests_every_domain = True
    defaults = {
        "steps": 6,
        "checkpoint_freq": 2,
        "hparams": {"lr": 0.01, "width": 4, "depth": 1, "activation": "tanh", "batch_size": 7},
    }

    def domain_names(self):
        return ["north", "east", "south", "west"]

    def class_names(self):
        return [f"class_{index}" for index in range(self.n_classes)]

    def load(self, trial_seed, test_envs):
        generator = torch.Generator().manual_seed(trial_seed)
        domains = []
        for index, size in enumerate([9, 6, 7, 8]):
            labels = torch.arange(size * self.scale) * 2 // 3 % max(self.n_classes, 2)
            inputs = torch.randn(len(labels), 3, generator=generator) + labels[:, None] * torch.tensor(
                [1, index / 3, 0]
            )
            domains.append((inputs, labels if self.n_classes else inputs[:, 0].sin() + labels))
        return Source.from_domains(domains)


@register_penalty("MeanLogitGap")
@dataclass
class MeanLogitGap(Penalty):
    def __call__(self, out):
        return out.mean_per_env(out.logits).var(0).sum()
