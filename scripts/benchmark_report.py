"""Times `report` on generated run folders, and exits non-zero if it misses a target.

python scripts/benchmark_report.py [--runs 10000]
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from records import DOMAINS, write_run

EVALUATIONS = 18
ALGORITHMS = ("ERM", "IRM", "VREx", "InCo", "GroupDRO", "CORAL", "Fishr", "IGA", "IB_ERM", "Fish")


def evaluation(generator: random.Random) -> dict[str, object]:
    """As many keys as a real four-domain run records."""
    keys = [f"env{i}_{split}_{kind}" for i in range(4) for split in ("in", "out") for kind in ("acc", "loss")]
    keys += [
        "val_score",
        "val_worst_group",
        "first_train_score",
        "test_score",
        "oracle_score",
        "loss",
        "risk",
    ]
    keys += ["penalty", "step_time", "examples_per_second", "mem_gb", "epoch"]
    return {key: generator.random() for key in keys} | {"env_risk": dict.fromkeys(DOMAINS[:3], 0.123456789)}


def write_sweep(root: Path, runs: int, draws: int) -> None:
    generator = random.Random(0)
    fixed = {f"setting_{index}": 0.5 for index in range(16)}
    grid = itertools.product(range(runs), ALGORITHMS, DOMAINS, range(3), range(draws))
    for index, (dataset, algorithm, domain, trial, draw) in enumerate(itertools.islice(grid, runs)):
        write_run(
            root / str(index),
            [evaluation(generator) for _ in range(EVALUATIONS)],
            dataset=f"Dataset{dataset}",
            algorithm=algorithm,
            test_envs=[domain],
            trial_seed=trial,
            hparams_seed=draw,
            hparams=fixed | {"lr": 0.001 * (1 + draw), "weight": 1.7**draw},
            searched=["lr", "weight"],
        )


def meets(name: str, target: float, *arguments: str) -> bool:
    started = time.perf_counter()
    command = [sys.executable, "-m", "ood_bench.report", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    print(
        f"{name:22} {seconds:5.2f} s (target {target:g}), {usage.ru_utime + usage.ru_stime:5.2f} s of CPU, "
        f"{usage.ru_maxrss / 1024:4.0f} MB{', FAILED' if status else ''}"
    )
    return status == 0 and seconds < target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    runs = parser.parse_args().runs
    met = [meets("--help", 1, "--help")]
    for count, draws, target in ((72, 1, 2), (runs, 20, 10)):
        with tempfile.TemporaryDirectory() as folder:
            write_sweep(Path(folder), count, draws)
            for form in ("terminal", "html"):
                met.append(meets(f"{count} runs, {form}", target, folder, "--format", form))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
