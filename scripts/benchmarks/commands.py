"""Whole commands whose work is not a large network."""

import pyarrow.csv
from benchmarks.generated import write_images, write_sweep, write_table
from benchmarks.harness import Bench, command, last_record, python, section, show, timed

VERBS = ("train", "sweep", "report", "reproduce", "data", "partition", "predict")


@section
def start(bench: Bench) -> None:
    torch, lightning = (python("-c", f"import {name}").seconds for name in ("torch", "lightning"))
    show(
        "`--help`, the slowest command",
        max(command(f"{verb} --help") for verb in VERBS),
        torch,
        "`import torch`",
    )
    show("A mistyped name", command("train --dataset PAX", status=2), torch, "`import torch`")
    line = "train --dataset ColoredDigits --steps 1"
    seconds, run = bench.run(line)
    show("A one-step run, with W&B offline", seconds, lightning, "`import lightning`")
    show("Reprinting it", command(line, "--output_dir", run), lightning, "`import lightning`")


@section
def seeds(bench: Bench) -> None:
    for method, dataset, count in (("IRM", "LinearToy", 100), ("InCo", "ColoredDigits", 10)):
        line = f"train --algorithm {method} --dataset {dataset} --n_seeds"
        many, one = (bench.run(line, number).seconds for number in (count, 1))
        show(f"{count} seeds of {method} on {dataset}", many, count * one, "a command for each")


@section
def ddp(bench: Bench) -> None:
    large = f"--dataset NoisyPACS --network resnet18.tv_in1k --data_dir {bench.pacs(100)}"
    sizes = {
        "ColoredDigits' MLP": "--dataset ColoredDigits --steps 200 --checkpoint_freq 100",
        "ResNet-18": f"{large} --steps 6 --checkpoint_freq 3",
    }
    for name, flags in sizes.items():
        runs = (bench.run(f"train --algorithm InCo {flags} --devices {count}").value for count in (2, 1))
        two, one = (last_record(run)["step_time"] for run in runs)
        show(f"A step of {name} on two processes", two, one, "one process")


@section
def sweep(bench: Bench) -> None:
    line = "sweep --algorithms InCo --datasets ColoredDigits --steps 1 --n_trials 1 --workers 1 --n_hparams"
    first, many = (bench.run(line, count).seconds for count in (1, 201))
    show("Each further one-step run of a sweep", (many - first) / 200, first, "the first")
    line = "sweep --algorithms InCo --datasets NoisyPACS --n_hparams 200 --dry_run"
    show("Planning a sweep of 2,400 runs", bench.run(line).seconds, first, "a sweep of one run")


@section
def report(bench: Bench) -> None:
    parse = "import sys, json, pathlib\nfor file in pathlib.Path(sys.argv[1]).rglob('*.jsonl'):\n"
    parse += "    list(map(json.loads, file.open()))"
    for count, draws in ((72, 1), (10_000, 20)):
        write_sweep(folder := bench.new_path(), count, draws)
        parsing = python("-c", parse, folder).seconds
        for form in ("terminal", "html"):
            seconds = command(f"report --format {form}", folder)
            show(f"`report` on {count:,} generated runs, {form}", seconds, parsing, "parsing their records")


@section
def own_data(bench: Bench) -> None:
    from ood_bench import load_model

    for rows in (10_000, 1_000_000):
        write_table(file := bench.new_path().with_suffix(".csv"), rows)
        reading = python("-c", "import sys, torch, pandas; pandas.read_csv(sys.argv[1])", file).seconds
        against = "importing torch, and `read_csv`"
        line = "train --dataset Table --target label --env_column site --algorithm InCo --data_dir"
        seconds, run = bench.run(line, file)
        show(f"`train` on a generated CSV of {rows:,} × 27", seconds, reading, against)
        seconds = command("predict", run, file, "--output", bench.new_path())
        show("`predict` on it", seconds, reading, against)
        frame = pyarrow.csv.read_csv(file).to_pandas()
        show(
            "`load_model(...).predict` on its DataFrame",
            timed(load_model(run).predict, frame).seconds,
            seconds,
            "the command",
        )
    line = "train --dataset Folder --network test_resnet --steps 10"
    line += " --hparams '{pretrained: false, image_size: 16}'"
    times = {}
    for count in (1000, 100_000):
        write_images(folder := bench.new_path(), count)
        times[count] = bench.run(line, "--data_dir", folder).seconds
    show("`train`, 10 steps on 100,000 tiny generated images", times[100_000], times[1000], "on 1,000")
