"""Time and peak memory of `train` on generated tables and image folders of two sizes each."""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from PIL import Image

TABLE = ["--dataset", "Table", "--target", "label", "--env_column", "site", "--algorithm", "InCo"]
FOLDER = ["--dataset", "Folder", "--network", "test_resnet", "--steps", "10", "--precision", "32"]
FOLDER += ["--hparams", '{"pretrained": false, "image_size": 16}']


def write_table(file: Path, n_rows: int) -> None:
    """20 numbers, 4 categories of 10 values and a date, in 3 domains."""
    random = np.random.default_rng(0)
    words = pa.array([f"kind {index}" for index in range(10)])
    columns = {f"x{index}": random.normal(size=n_rows).round(4) for index in range(20)}
    columns |= {f"c{index}": words.take(random.integers(0, 10, n_rows)) for index in range(4)}
    columns["day"] = random.integers(18_000, 19_000, n_rows).astype("datetime64[D]")
    columns["site"] = random.integers(0, 3, n_rows)
    columns["label"] = columns["x0"] + random.normal(size=n_rows) > 0
    pyarrow.csv.write_csv(pa.table(columns), file)


def write_images(root: Path, n_images: int) -> None:
    """16 × 16 pixels, 4 domains, 5 classes."""
    for index in range(20):
        folder, content = root / f"domain{index % 4}" / f"class{index % 5}", io.BytesIO()
        folder.mkdir(parents=True)
        Image.effect_noise((16, 16), 10 + index).convert("RGB").save(content, "png")
        for number in range(n_images // 20):
            (folder / f"{number}.png").write_bytes(content.getvalue())


def measure(folder: Path, flags: list[str]) -> str:
    command = [sys.executable, "-m", "ood_bench.train", "--wandb_mode", "disabled", *flags]
    command += ["--data_dir", str(folder / "data"), "--output_dir", str(folder / "run")]
    environment = os.environ | {"OOD_BENCH_CACHE": str(folder / "cache")}
    start = time.monotonic()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    lines = [(time.monotonic() - start, line) for line in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(b"".join(line for _, line in lines).decode())
    return (
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {time.monotonic() - start:.1f} s in all, "
        f"first message after {lines[0][0]:.1f} s, peak {usage.ru_maxrss / 2**20:.2f} GiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--images", type=int, nargs="*", default=[10_000, 100_000])
    options = parser.parse_args()
    for unit, write, flags in (("rows", write_table, TABLE), ("images", write_images, FOLDER)):
        for size in getattr(options, unit):
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder) / "data", size)
                print(f"{size:,} {unit}: {measure(Path(folder), flags)}", flush=True)


if __name__ == "__main__":
    main()
