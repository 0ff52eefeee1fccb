"""Times `update` of the methods in a clone of DomainBed: CLONE BATCH_SIZE NAME... It prints JSON.

The batches are random tensors, so DomainBed's loading is not counted against it.
"""

import json
import sys
import time
from unittest.mock import patch

import timm
import torch
import torchvision

clone, batch_size, *names = sys.argv[1:]
sys.path.insert(0, clone)
device = "cuda" if torch.cuda.is_available() else "cpu"
weights = timm.create_model("resnet50.tv_in1k", pretrained=True).state_dict()
blank = torchvision.models.resnet50


def resnet50(**_: object) -> torch.nn.Module:
    """The same weights as torchvision's, without a second download."""
    network = blank()
    network.load_state_dict(weights)
    return network


def step_time(name: str) -> float:
    from domainbed import algorithms, hparams_registry

    hparams = hparams_registry.default_hparams(name, "PACS") | {"resnet50_augmix": False, "freeze_bn": True}
    method = algorithms.get_algorithm_class(name)((3, 224, 224), 7, 3, hparams).to(device)
    images, labels = torch.randn(3, int(batch_size), 3, 224, 224), torch.randint(7, (3, int(batch_size)))
    batches, times = list(zip(images.to(device), labels.to(device), strict=True)), []
    for _ in range(3):
        started = time.perf_counter()
        method.update(batches)
        times.append(time.perf_counter() - started)
    return min(times)


with patch("torchvision.models.resnet50", resnet50):
    print(json.dumps({name: step_time(name) for name in names}))
