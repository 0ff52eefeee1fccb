"""Every partitioner from Python and as a command, and Decorr beside Algorithm 1 as printed."""

from typing import Any

from benchmarks.harness import Bench, section, show, timed

from ood_bench.partitioners import PARTITIONERS

PRINTED_STEPS = 5000


def _pacs_features(bench: Bench) -> tuple[Any, Any]:
    """Of the training rows of every second image."""
    from ood_bench import create_datamodule

    (trial,) = create_datamodule("NoisyPACS", recipe="quick", data_dir=str(bench.pacs(2))).trials
    return trial.inputs.fixed(trial.training_rows), trial.labels[trial.training_rows]


def _beside_printed(name: str, X: Any, printed_steps: int) -> None:
    import torch

    from ood_bench import Decorr
    from ood_bench.partitioners.correlation import distance_and_gradient
    from ood_bench.partitioners.inputs import standardised

    def fit(**parameters: Any) -> tuple[float, str]:
        seconds, model = timed(Decorr(random_state=0, **parameters).fit, X)
        distance = distance_and_gradient(standardised(X).double(), torch.from_numpy(model.weights_[0]))[0]
        return seconds, f"{model.n_iter_:,} steps to d² {distance:,.1f}"

    theirs, reached = fit(solver="printed", max_iter=printed_steps)
    ours, outcome = fit(size_penalty=100)
    scaled = f", scaled to {PRINTED_STEPS:,}" * (printed_steps < PRINTED_STEPS)
    what = f"Decorr at λ = 100 on {name}: {outcome}"
    show(what, ours, theirs * PRINTED_STEPS / printed_steps, f"as printed: {reached}{scaled}")


@section
def partitioners(bench: Bench) -> None:
    import torch

    from ood_bench import Decorr

    X, y = _pacs_features(bench)
    for part, printed_steps in ((X[::2, :128], PRINTED_STEPS), (X, 30)):
        name = f"{len(part):,} × {part.shape[1]:,} PACS features"
        _beside_printed(name, part, printed_steps)
    # HRM is left out of the wide case: its cost grows with the square of the width.
    for part, labels, left_out in ((X[::2, :32], y[::2], ()), (X, y, ("HRM",))):
        names = [name for name in PARTITIONERS.names() if name not in left_out]
        times = {name: timed(PARTITIONERS[name](random_state=0).fit, part, labels).seconds for name in names}
        for name in (name for name in names if name != "KMeans"):
            show(
                f"{name} on {len(part):,} × {part.shape[1]:,} of them",
                times[name],
                times["KMeans"],
                "k-means",
            )
    tall = torch.randn(1_000_000, 3).matmul(torch.randn(3, 100)).add_(torch.randn(1_000_000, 100)).relu_()
    ours, theirs = (
        timed(each(random_state=0).fit, tall).seconds for each in (Decorr, PARTITIONERS["KMeans"])
    )
    show("Decorr on 1,000,000 × 100 generated values", ours, theirs, "k-means")
    for dataset in ("LinearToy", "ColoredMNIST"):
        ours, theirs = (
            bench.run(f"partition --dataset {dataset} --partition {name}").seconds
            for name in ("Decorr", "Random")
        )
        show(f"`partition` of {dataset} with Decorr", ours, theirs, "with Random")
