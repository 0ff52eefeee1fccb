"""What a finished run leaves: the selected model, result.json, and the words that report it."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import orjson
from safetensors.torch import save
from torch import Tensor

from ood_bench.analysis.selection import find_rule
from ood_bench.core.files import atomic
from ood_bench.runs.folder import FORMAT_VERSION, Record
from ood_bench.runs.job import Job
from ood_bench.runs.placement import Placement
from ood_bench.runs.wandb_keys import metrics_by_domain

OF_PROGRESS = (
    "loss",
    "risk",
    "penalty",
    "env_risk",
    "step_time",
    "examples_per_second",
    "mem_gb",
    "epoch",
    "args",
    "hparams",
)
OF_TEST = {
    "worst_test_score": "worst test set",
    "test_worst_group": "worst group",
    "test_weighted": "weighted by training groups",
}


def write_model(job: Job, state: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> None:
    """The file alone is enough to apply the model. `inputs` says what it takes and how that is prepared."""
    config = job.config
    card = {"network": config.network, "hparams": config.hparams, "classes": job.data["classes"], **inputs}
    hardware = job.folder.read(job.folder.config_file)["hardware"]
    card["precision"] = hardware["precision"]
    if config.hparams["freeze_backbone"]:
        # Frozen features are computed in bf16 wherever that is allowed, also for a head in fp32.
        kind = next((kind for kind in ("cpu", "mps") if hardware["device"].endswith(kind)), "cuda")
        is_bf16 = Placement(kind).precision(config.precision, allows_mixed=True) == "bf16-mixed"
        card["backbone_precision"] = "bf16-mixed" if is_bf16 else "32-true"
    metadata = {"ood_bench": orjson.dumps({"format_version": FORMAT_VERSION, **card}).decode()}
    tensors = {name: value.cpu().contiguous() for name, value in state.items()}
    with atomic(job.folder.model_file) as staged:
        staged.write_bytes(save(tensors, metadata))


def write_result(job: Job, record: Record) -> None:
    rule, data = find_rule(job.config.selection), job.data
    by_domain = zip(metrics_by_domain(record, data).items(), data["roles"], strict=True)
    result = {
        "score": record["test_score"],
        "metric": data["metric"],
        "selection": rule.name,
        "sees_test_data": rule.sees_test_data,
    }
    result |= {
        key: value for key, value in record.items() if key not in OF_PROGRESS and not key.startswith("env")
    }
    result["envs"] = {name: {"role": role, **metrics} for (name, metrics), role in by_domain}
    job.folder.write(job.folder.result_file, result)


def show_score(value: float, metric: str) -> str:
    return f"{value:.4g}" if metric == "mse" else f"{100 * value:.1f}%"


def _mean_of(results: Sequence[Mapping[str, Any]], key: str) -> str:
    values, metric = [result[key] for result in results], results[0]["metric"]
    error = f" ± {show_score(stdev(values) / len(values) ** 0.5, metric)}" if len(values) > 1 else ""
    return show_score(fmean(values), metric) + error


def describe_results(jobs: Sequence[Job]) -> str:
    """Each domain's scores, then the one number to quote."""
    results = [job.folder.read(job.folder.result_file) for job in jobs]
    config, first = jobs[0].config, results[0]
    suffix = "mse" if first["metric"] == "mse" else "acc"
    lines = []
    for name, metrics in first["envs"].items():
        of_domain = [result["envs"][name] | {"metric": first["metric"]} for result in results]
        keys = [
            key
            for split in ("train", "val", "test")
            if all((key := f"{split}_{suffix}") in each for each in of_domain)
        ]
        scores = "   ".join(f"{key.split('_')[0]} {_mean_of(of_domain, key)}" for key in keys)
        lines.append(f"  {name:{max(map(len, first['envs']))}}  {metrics['role']:10}  {scores}")
    if further := [f"{words} {_mean_of(results, key)}" for key, words in OF_TEST.items() if key in first]:
        lines.append(f"  Test: {', '.join(further)}")
    method = f"{config.partition} + {config.algorithm}" if config.partition else config.algorithm
    basis = f"step {first['step']}" if len(jobs) == 1 else f"mean ± standard error of {len(jobs)} seeds"
    metric = first["metric"].replace("mse", "MSE")
    lines.append(
        f"{method} on {config.dataset}: test {metric} {_mean_of(results, 'score')} "
        f"on held-out {' and '.join(config.test_envs)} "
        f"({basis}; selection: {find_rule(config.selection).label})"
    )
    return "\n".join(lines)
