import pytest
import timm
import torch
from safetensors.torch import load_file
from support import TINY_RESNET, read_json, train

from ood_bench.networks.backbone import Backbone, ImageNetwork, full_name
from ood_bench.networks.base import Architecture

SHAPE = (3, 32, 32)


@pytest.mark.parametrize("name", ["resnet18", "resnet26d", "test_resnet", "test_efficientnet"])
def test_folding_changes_neither_outputs_nor_gradients(name):
    folded = Backbone(name, SHAPE, pretrained=False, freeze_bn=True, seed=0).double()
    folded.renormalises = False
    for key, value in folded.state_dict().items():
        if value.ndim == 1 and value.is_floating_point():
            value.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(len(key)))
    plain = timm.create_model(name, num_classes=0).double().eval()
    plain.load_state_dict(folded.model.state_dict())
    images = torch.randn(2, *SHAPE, dtype=torch.float64)
    outputs = [network(images) for network in (folded, plain)]
    torch.testing.assert_close(*outputs)
    gradients = [
        torch.autograd.grad(out.square().mean(), list(net.parameters()))
        for out, net in zip(outputs, (folded, plain), strict=True)
    ]
    torch.testing.assert_close(*gradients)


def test_every_norm_of_resnet50_is_folded():
    backbone = Backbone("resnet50.tv_in1k", SHAPE, pretrained=False, freeze_bn=True, seed=0)
    assert not any(type(module) is torch.nn.BatchNorm2d for module in backbone.modules())


@pytest.mark.parametrize("frozen", [True, False])
def test_frozen_batch_norm_keeps_its_statistics_and_trains_its_scale(frozen, tiny_pacs, tmp_path):
    options = TINY_RESNET | {"hparams": TINY_RESNET["hparams"] | {"freeze_bn": frozen}, "selection": "last"}
    train(tmp_path, dataset="PACS", data_dir=tiny_pacs, steps=4, checkpoint_freq=2, **options)
    weights = load_file(tmp_path / "model.safetensors")
    assert all(not value.any() for key, value in weights.items() if "running_mean" in key) == frozen
    assert (weights["backbone.model.bn1.weight"] != 1).any()
    assert read_json(tmp_path / "config.json")["hparams"]["freeze_bn"] == frozen


def test_weights_trained_with_another_normalisation_get_theirs():
    backbone = Backbone("test_vit.r160_in1k", SHAPE, pretrained=False, freeze_bn=True, seed=0).eval()
    pixels = torch.rand(2, *SHAPE)
    mean, std = (
        torch.tensor(each).view(3, 1, 1)
        for each in (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    )
    torch.testing.assert_close(
        backbone((pixels - mean) / std), backbone.model((pixels - 0.5) / 0.5), atol=1e-4, rtol=0
    )


def test_a_bare_name_is_stored_with_its_tag():
    assert full_name("ResNet50") == "resnet50.a1_in1k"
    assert full_name("resnet50.tv_in1k") == "resnet50.tv_in1k"


def test_the_compiled_network_is_one_graph_with_the_same_gradients(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda module, mode: compile(module, backend="aot_eager", fullgraph=True)
    )
    network, images = (
        ImageNetwork("test_resnet", SHAPE, 3, Architecture(pretrained=False), 0),
        torch.randn(1, 2, *SHAPE),
    )
    names = list(network.state_dict())

    def gradients():
        return torch.autograd.grad(network(images)[1].square().sum(), list(network.parameters()))

    eager = gradients()
    network.compile_for_training(cuda_graphs=False)
    torch.testing.assert_close(gradients(), eager)
    assert list(network.state_dict()) == names


def test_the_runs_of_a_random_search_compile_for_the_first_batch_size_and_once_for_all_others(
    tiny_pacs, tmp_path, monkeypatch
):
    graphs, compile = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, mode=None: compile(function, backend=count))
    for size, method in enumerate(["ERM", "InCo", "IRM", "CORAL"], 4):
        options = TINY_RESNET | {"hparams": TINY_RESNET["hparams"] | {"batch_size": size}, "compile": "on"}
        train(tmp_path / method, algorithm=method, dataset="PACS", data_dir=tiny_pacs, steps=1, **options)
    assert len(graphs) == 2


def test_a_convolutional_network_on_tiny_images_trains_in_float32(tmp_path):
    hparams = {"pretrained": False, "batch_size": 4, "copies": 1}
    train(tmp_path, dataset="ColoredDigits", network="test_resnet", steps=1, hparams=hparams)
    assert read_json(tmp_path / "config.json")["hardware"]["precision"] == "32-true"
