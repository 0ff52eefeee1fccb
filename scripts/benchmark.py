"""Times ood_bench through its commands, each beside a baseline in the same run.

    python scripts/benchmark.py pacs                      # the whole main job: for a GPU
    python scripts/benchmark.py pacs --steps 6 --every 20 # a few steps on every 20th image: for a CPU
    python scripts/benchmark.py start methods streaming seeds ddp sweep partitioners predict

Real data comes from $OOD_BENCH_DATA. Caches start empty, in a temporary folder.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

SECTIONS: dict[str, Callable[["Bench"], None]] = {}


def section(function: Callable[["Bench"], None]) -> Callable[["Bench"], None]:
    SECTIONS[function.__name__] = function
    return function


def timed(*words: object) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode and "Unknown" not in done.stderr:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def show(what: str, ours: float, baseline: float | None = None, against: str = "") -> None:
    beside = f"   {against}: {baseline:.3g} s ({baseline / ours:.2f}x ours)" if baseline else ""
    print(f"{what:52} {ours:8.3g} s{beside}", flush=True)


class Bench:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.options, self._numbers = folder, options, count()

    def new_folder(self) -> Path:
        return self.folder / f"out{next(self._numbers)}"

    def command(self, verb: str, flags: str, *more: object) -> tuple[float, Path]:
        output = self.new_folder()
        return timed("-m", f"ood_bench.{verb}", "--output_dir", output, *flags.split(), *more)[0], output

    def pacs(self, every: int) -> Path:
        """A data folder with every n-th image of PACS."""
        from ood_bench.datasets.base import create_dataset

        target = self.folder / f"every{every}"
        for example in [] if target.exists() else create_dataset("PACS").examples[::every]:
            link = target / "PACS" / example.domain / example.label / example.file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(example.file.resolve())
        return target


def last_record(run: Path) -> dict[str, float]:
    return json.loads((run / "results.jsonl").read_text().splitlines()[-1])


def step_time(run: Path) -> float:
    """Of the last stretch, so without warming up."""
    return last_record(run)["step_time"]


@section
def pacs(bench: Bench) -> None:
    data, steps = bench.pacs(bench.options.every), bench.options.steps
    schedule = ["--steps", steps, "--checkpoint_freq", min(300, steps // 2)]
    total, printed = timed(Path(__file__).with_name("baseline.py"), data / "PACS", *schedule)
    for caches in ("cold", "warm"):
        seconds, run = bench.command(
            "train", "--algorithm InCo --dataset NoisyPACS", "--data_dir", data, *schedule
        )
        show(f"NoisyPACS, {steps} steps, {caches} caches", seconds, total, "plain loop")
    show("  one step", step_time(run), statistics.median(json.loads(printed)["steps"][1:]), "plain loop")
    print(f"  peak GPU memory: {last_record(run)['mem_gb']:.1f} GiB")


@section
def start(bench: Bench) -> None:
    torch_import = timed("-c", "import torch")[0]
    show("train --help", timed("-m", "ood_bench.train", "--help")[0], torch_import, "import torch")
    show(
        "a mistyped name", timed("-m", "ood_bench.train", "--dataset", "PAX")[0], torch_import, "import torch"
    )
    seconds, run = bench.command("train", "--dataset ColoredDigits --steps 1")
    show("a one-step run, with W&B offline", seconds, timed("-c", "import lightning")[0], "import lightning")
    show(
        "reprinting a finished run",
        timed("-m", "ood_bench.train", "--config", run / "config.json", "--output_dir", run)[0],
    )
    for caches in ("first decode", "cached"):
        show(f"data check PACS, {caches}", timed("-m", "ood_bench.data", "check", "PACS")[0])


@section
def methods(bench: Bench) -> None:
    from ood_bench.algorithms import ALGORITHMS

    # JTT's step is ERM's on other rows, and so is DFR's.
    names = [name for name in ALGORITHMS.names() if name not in ("JTT", "DFR")]
    flags = "--datasets NoisyPACS --test_envs sketch --n_trials 1 --workers 1 --steps 4 --checkpoint_freq 2"
    hparams = json.dumps({"batch_size": bench.options.batch_size, "warmup_steps": 0})
    _, sweep = bench.command(
        "sweep", flags, "--algorithms", *names, "--data_dir", bench.pacs(100), "--hparams", hparams
    )
    times = {name: step_time(next(sweep.glob(f"NoisyPACS-{name}-sketch*"))) for name in names}
    for name, seconds in times.items():
        show(f"{name}: a ResNet-50 step of 3 × {bench.options.batch_size}", seconds, times["ERM"], "ERM")


@section
def streaming(bench: Bench) -> None:
    import torch

    from ood_bench import create_datamodule

    data = create_datamodule("NoisyPACS", steps=21)
    data.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    data.setup("fit")
    seconds = {}
    for hold in (True, False):
        data.trials[0].inputs.store.to(data.device, hold)
        batches = iter(data.train_dataloader())
        next(batches)
        started = time.perf_counter()
        sum(batch.inputs.flatten(2)[0, 0, 0] for batch in batches).item()
        seconds[hold] = (time.perf_counter() - started) / 20
    show("an augmented batch of 96, streamed from the cache", seconds[False], seconds[True], "held")


@section
def seeds(bench: Bench) -> None:
    flags = f"--algorithm IRM --dataset {bench.options.small_dataset} --n_seeds"
    show(
        f"100 seeds of {bench.options.small_dataset}",
        bench.command("train", flags, 100)[0],
        bench.command("train", flags, 1)[0],
        "one seed",
    )


@section
def ddp(bench: Bench) -> None:
    flags = "--algorithm InCo --dataset NoisyPACS --network resnet18.tv_in1k"
    flags += " --steps 4 --checkpoint_freq 2 --devices"
    two, one = (step_time(bench.command("train", flags, n, "--data_dir", bench.pacs(100))[1]) for n in (2, 1))
    show("a ResNet-18 step on two processes", two, one, "one process")


@section
def sweep(bench: Bench) -> None:
    flags = "--algorithms InCo --datasets ColoredDigits --steps 1 --n_trials 1 --workers 1 --n_hparams"
    (few, _), (many, folder) = (bench.command("sweep", flags, n) for n in (1, 41))
    show("each further tiny run of a sweep", (many - few) / 40, few, "the first")
    show("report on those 41 runs", timed("-m", "ood_bench.report", folder)[0])


@section
def partitioners(bench: Bench) -> None:
    flags = "--dataset ColoredMNIST --partition"
    hparams = ["--hparams", json.dumps({"partition_features": "inputs", "partition_reference_steps": 10})]
    times = {
        name: bench.command("partition", flags, name, *hparams)[0]
        for name in ("Random", "Decorr", "KMeans", "EIIL", "XRM")
    }
    for name, seconds in times.items():
        show(f"partition ColoredMNIST's pixels with {name}", seconds, times["Random"], "Random")


@section
def predict(bench: Bench) -> None:
    data = bench.pacs(20)
    seconds, run = bench.command("train", "--dataset PACS --recipe quick --steps 100", "--data_dir", data)
    show("quick recipe on 500 images, features included", seconds)
    show("predict on those 500 images", timed("-m", "ood_bench.predict", run, data / "PACS")[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--steps", type=int, default=5001, help="for pacs")
    parser.add_argument("--every", type=int, default=1, help="for pacs: use every n-th image")
    parser.add_argument("--batch_size", type=int, default=8, help="for methods")
    parser.add_argument("--small_dataset", default="LinearToy", help="for seeds")
    options = parser.parse_args()
    for name in options.sections:
        with tempfile.TemporaryDirectory() as folder:
            from ood_bench.core.files import default_data_dir

            os.environ["OOD_BENCH_DATA"] = str(default_data_dir())
            os.environ |= {
                "OOD_BENCH_CACHE": f"{folder}/cache",
                "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
            }
            SECTIONS[name](Bench(Path(folder), options))


if __name__ == "__main__":
    main()
