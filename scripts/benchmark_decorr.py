"""Times Decorr against Algorithm 1 as printed (`wide`), or its time and memory on many rows (`tall`)."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from ood_bench.partitioners.correlation import distance_and_gradient
from ood_bench.partitioners.decorr import Decorr
from ood_bench.partitioners.diagnostics import correlation_distance
from ood_bench.partitioners.inputs import as_matrix, row_chunks, standardised

PRINTED_STEPS = 5000


def synthetic_features(rows: int, columns: int) -> np.ndarray:
    """Low-rank ReLU features with noise, made in chunks so that the peak memory is Decorr's."""
    torch.manual_seed(0)
    rank = max(2, columns // 32)
    mixing, X = torch.randn(rank, columns) / rank**0.5, torch.empty(rows, columns)
    for chunk in row_chunks(X):
        X[chunk] = X[chunk].normal_().addmm_(torch.randn(len(X[chunk]), rank), mixing, beta=0.5).relu_()
    return X.numpy()


def timed(X: np.ndarray, **parameters: object) -> tuple[Decorr, float]:
    started = time.perf_counter()
    model = Decorr(random_state=0).set_params(**parameters).fit(X)
    return model, time.perf_counter() - started


def report(name: str, X: np.ndarray, model: Decorr, seconds: float) -> None:
    Z, weights = standardised(as_matrix(X)), model.weights_[0]
    distance = distance_and_gradient(Z.double(), torch.from_numpy(weights))[0]
    print(
        f"  {name}: {model.n_iter_} steps, {seconds:.2f} s, d² {distance:,.2f}, "
        f"mean weight {weights.mean():.3f}",
        flush=True,
    )


def compare(X: np.ndarray, printed_seconds: float | None) -> None:
    """Runs the printed descent for about `printed_seconds`, or in full."""
    print(f"{X.shape[0]:,} × {X.shape[1]:,}, d² at equal weights {correlation_distance(X):,.1f}")
    steps = PRINTED_STEPS
    if printed_seconds is not None:
        steps = int(np.clip(2 * printed_seconds / timed(X, solver="printed", max_iter=2)[1], 1, steps))
    printed, seconds = timed(X, solver="printed", max_iter=steps)
    report("printed", X, printed, seconds)
    in_full = seconds * PRINTED_STEPS / steps
    if steps < PRINTED_STEPS:
        print(f"  printed, scaled to {PRINTED_STEPS} steps: {in_full:,.0f} s; its final d² is not measured")
    for name, penalty in (("spectral, equal sizes", None), ("spectral, λ = 100", 100)):
        model, seconds = timed(X, size_penalty=penalty)
        report(name, X, model, seconds)
        print(f"    {in_full / seconds:,.0f}x faster")


def wide(features: Path | None, printed_seconds: float, subset: list[int]) -> None:
    X = np.load(features).astype(np.float32) if features else synthetic_features(8000, 2048)
    print(features or "Synthetic low-rank ReLU features, a stand-in for real ones")
    compare(X, printed_seconds)
    random = np.random.default_rng(0)
    kept = (random.permutation(total)[:size] for total, size in zip(X.shape, subset, strict=True))
    compare(X[np.ix_(*kept)], None)


def tall(n_environments: int) -> None:
    idle = psutil.Process().memory_info().rss
    X = synthetic_features(1_000_000, 100)
    model, seconds = timed(X, n_environments=n_environments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if psutil.LINUX else 1) - idle
    print(f"1,000,000 × 100 synthetic float32, d² at equal weights {correlation_distance(X):,.1f}")
    report("spectral, equal sizes", X, model, seconds)
    print(f"  peak memory, with the input and without the libraries: {peak / X.nbytes:.2f}x the input")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["wide", "tall"])
    parser.add_argument("--features", type=Path, help="a .npy file of rows × columns; default: synthetic")
    parser.add_argument("--printed_seconds", type=float, default=90, help="for the printed descent")
    parser.add_argument(
        "--subset",
        type=int,
        nargs=2,
        default=[2000, 256],
        metavar=("ROWS", "COLUMNS"),
        help="the random part on which the printed descent takes all its steps",
    )
    parser.add_argument("--n_envs", type=int, default=2, help="for tall")
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} CPU thread(s)")
    if args.case == "tall":
        tall(args.n_envs)
    else:
        wide(args.features, args.printed_seconds, args.subset)


if __name__ == "__main__":
    main()
