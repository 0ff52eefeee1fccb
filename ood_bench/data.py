"""Lists the datasets, fetches and checks them, and draws a sample of each environment."""

from pathlib import Path
from typing import Literal

from ood_bench.core.command import Arguments, command
from ood_bench.core.errors import UserError
from ood_bench.datasets import DATASETS
from ood_bench.runs.flags import parse_flags, take
from ood_bench.runs.plugins import load_plugins
from ood_bench.runs.request import DataOptions, Options, Request


class Action(Options):
    positional = ("action", "dataset")

    action: Literal["list", "fetch", "check", "show"] | None = None
    """list, fetch, check (reads every file) or show. Default: list, or check for a named dataset."""
    dataset: str | None = None
    """The dataset's name."""
    output: Path | None = None
    """For show: the picture. Default: DATASET.png."""


@command
def main(arguments: Arguments) -> None:
    values = parse_flags("data", __doc__, arguments, Action, DataOptions)
    options, shared = take(Action, values), take(DataOptions, values)
    load_plugins(shared.plugin)
    action = options.action or ("check" if options.dataset else "list")
    if action != "list" and options.dataset is None:
        raise UserError(f"Name the dataset to {action}: {', '.join(DATASETS.names())}.")
    request = None if action == "list" else take(Request, values).spelt()

    from ood_bench.datasets import overview

    if request is None:
        print(overview.list_datasets(shared.data_dir))
        return

    from ood_bench.runs.job import Job

    job = Job.of(request)
    if action == "fetch":
        print(job.dataset.root() if job.dataset.origin else f"{request.dataset} needs no download.")
    elif action == "check":
        print(overview.count_rows(job.load_trial()))
        print(f"{request.dataset} can be read. Fingerprint: {job.data['fingerprint']}")
    else:
        picture = options.output or Path(f"{request.dataset}.png")
        overview.draw_samples(job.load_trial(), picture)
        print(picture)


if __name__ == "__main__":
    main()
