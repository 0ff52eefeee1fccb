"""The examples of docs/own-data.md, shortened to a few steps of a tiny network."""

import re
import shlex
from pathlib import Path

from support import TINY_RESNET, run, write_image_tree
from test_table import houses

PAGE = (Path(__file__).parents[1] / "docs" / "own-data.md").read_text(encoding="utf-8")


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    houses().to_csv("houses.csv", index=False)
    write_image_tree(tmp_path / "photos", ["day", "dusk", "night"], ["cat", "dog"])
    for verb, words in re.findall(r"^python -m ood_bench\.(\w+) (.*)$", PAGE, re.MULTILINE):
        shorter = {"steps": 3, "wandb_mode": "disabled"} | (TINY_RESNET if "Folder" in words else {})
        run(verb, *shlex.split(words), **(shorter if verb == "train" else {}))
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert names["probabilities"].shape == (16, 2)
    assert len(names["prices"]) == len(Path("prices.csv").read_text().splitlines()) - 1 == 600
