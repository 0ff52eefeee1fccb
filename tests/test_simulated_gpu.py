"""The GPU's branches, on a stand-in that only keeps track of where each tensor is."""

import pytest
import torch
from method_runs import METHODS, settings
from simulated_gpu import simulated_gpu
from support import TINY_RESNET, TOY, comparable_records, read_json, run, stop_at, train

from ood_bench.datasets.image_store import ImageFiles

IMAGES = {"algorithm": "InCo", "dataset": "NoisyPACS", "steps": 4, "checkpoint_freq": 2, **TINY_RESNET}


def images(**hparams):
    return IMAGES | {"hparams": IMAGES["hparams"] | hparams}


def partitioned(name, **hparams):
    return settings("IRM", scale=30, partition_allow_one_class=True, **hparams) | {"partition": name}


CASES = {
    **{name: settings(name) for name in METHODS},
    **{f"{name}, stacked": settings(name) | {"n_seeds": 2} for name in METHODS},
    **{f"{name}, images": images(warmup_steps=1) | {"algorithm": name} for name in ("Fish", "MIRO", "Mixup")},
    **{name: partitioned(name) for name in ("Decorr", "Random", "KMeans", "EIIL")},
    "HRM": partitioned("HRM", partition_steps=5, partition_rounds=1),
    "XRM": partitioned("XRM", partition_steps=20),
    "linear EIIL": partitioned("EIIL") | {"network": "linear"},
    "regression EIIL": partitioned("EIIL", n_classes=0) | {"network": "linear"},
    "trained features": partitioned("Decorr", partition_features="erm", partition_reference_steps=2),
    "full batch": settings("InCo", batch_size=None) | {"noise": [0, 0.5, 0, 0]},
    "Poisson": settings("InCo", noise_kind="poisson", fresh_noise=True) | {"noise": [0, 0.5, 0, 0]},
    "robust": settings("InCo", scale=30) | {"recipe": "robust", "noise": [0, 2, 0, 0]},
    "linear metrics": {"dataset": "LinearToy", "algorithm": "IRM", "steps": 3, "n_seeds": 2},
    "adaptation": {
        "algorithm": "CIDA_InCo",
        "dataset": "Circle",
        "steps": 4,
        "hparams": {"use_test_inputs": True, "stages": 2, "width": 8, "n_rows": 12},
    },
    "the main job": images(),
    "images, streamed": images(),
    "images, Decorr": images(partition_features="test_resnet") | {"partition": "Decorr"},
    **{f"images, {name}": images() | {"recipe": name} for name in ("quick", "strong", "robust")},
    "images, DomainBed's way": images(augment_validation=True, eval_train=True, freeze_bn=False),
}


def last_run(folder):
    return max(folder.rglob("result.json")).parent


def test_the_stand_in_refuses_what_a_gpu_would():
    with simulated_gpu():
        there = torch.ones(2).to("cuda") * 2
        assert (there.device.type, there.cpu().numpy().sum()) == ("cuda", 4)
        for mistake in (
            lambda: there + torch.ones(2),
            lambda: torch.ones(3)[there.long()],
            lambda: there.uniform_(generator=torch.Generator()),
            there.numpy,
        ):
            with pytest.raises((RuntimeError, TypeError), match=r"GPU|device"):
                mistake()


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_is_stopped_and_resumed_there_equals_the_hosts(case, tiny_pacs, tmp_path, monkeypatch):
    options = CASES[case] | {"data_dir": tiny_pacs, "precision": "32"}
    train(tmp_path / "host", **options)
    ImageFiles.store.cache_clear()
    monkeypatch.setenv("OOD_BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "ood_bench.datasets.image_store.SHARE_OF_FREE_GPU_MEMORY", 0.3 * ("streamed" not in case)
    )
    with simulated_gpu():
        if "partition" not in options and "JTT" not in case:
            with stop_at(3, "signal"):
                train(tmp_path / "gpu", accelerator="auto", **options)
        train(tmp_path / "gpu", accelerator="auto", **options)
    host, gpu = (last_run(tmp_path / name) for name in ("host", "gpu"))
    assert read_json(gpu / "config.json")["hardware"]["device"] == "simulated"
    for ours, theirs in zip(comparable_records(gpu), comparable_records(host), strict=True):
        assert ours | {"mem_gb": 0} == pytest.approx(theirs, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    "options", [TOY, IMAGES, IMAGES | {"recipe": "quick"}], ids=["toy", "images", "quick"]
)
def test_default_precision_and_predict(options, tiny_pacs, tmp_path, capsys):
    with simulated_gpu():
        score = train(tmp_path, accelerator="auto", data_dir=tiny_pacs, **options)["score"]
        capsys.readouterr()
        run("predict", tmp_path)
    assert f"{100 * score:.1f}%" in capsys.readouterr().err
