"""Ways to run the commands, and generated data in the real layouts."""

import json
import subprocess
import sys
from importlib import import_module

import numpy as np
from PIL import Image

# A ResNet that trains in milliseconds and needs no download.
TINY_RESNET = {"network": "test_resnet", "hparams": {"pretrained": False, "image_size": 32, "batch_size": 4}}


def flags(**options):
    words = []
    for name, value in options.items():
        if value is True:
            words.append(f"--{name}")
        elif value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            words += [
                f"--{name}",
                *(json.dumps(each) if isinstance(each, dict) else str(each) for each in values),
            ]
    return words


def run(verb, *words, **options):
    """Runs a command in this process. A user's mistake raises SystemExit."""
    import_module(f"ood_bench.{verb}").main([*map(str, words), *flags(**options)])


def train(output_dir, **options):
    """Trains in this process and returns result.json, if the folder holds a single run."""
    run("train", output_dir=output_dir, **{"wandb_mode": "disabled", "accelerator": "cpu"} | options)
    return read_json(output_dir / "result.json") if (output_dir / "result.json").exists() else None


def command_line(verb, **options):
    return [sys.executable, "-m", f"ood_bench.{verb}", *flags(**options)]


def run_process(verb, **options):
    return subprocess.run(command_line(verb, **options), capture_output=True, text=True, timeout=300)


def read_json(file):
    return json.loads(file.read_text())


def read_records(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def write_image_tree(root, domains, classes, per_class=8, size=(40, 40)):
    """Each class has its own hue, so that a network can learn them."""
    random = np.random.default_rng(0)
    for domain in domains:
        for label, name in enumerate(classes):
            folder = root / domain / name
            folder.mkdir(parents=True)
            for number in range(per_class):
                pixels = random.integers(0, 120, (size[1], size[0], 3))
                pixels[..., label % 3] += 130
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
