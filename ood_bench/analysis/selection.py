"""Selection rules: which evaluation of a run counts, computed from its records."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ood_bench.core.errors import match_name
from ood_bench.runs.folder import Record


@dataclass(frozen=True)
class Rule:
    name: str
    description: str
    criterion: str | None
    """The record key whose best value wins, among checkpoints and among hyperparameter draws."""
    sees_test_data: bool = False
    last_step_only: bool = False
    admits: Callable[[Record], bool] = lambda record: True

    @property
    def label(self) -> str:
        return self.description + (" (sees test data)" if self.sees_test_data else "")

    def merit(self, record: Record, metric: str) -> float | None:
        """Higher is better. None if the record lacks what the rule needs."""
        value = record.get(self.criterion) if self.criterion else None
        if value is None or not math.isfinite(value):
            return None
        return -value if metric == "mse" else value

    def choose(self, records: Sequence[Record], metric: str) -> Record | None:
        """The chosen evaluation of one run. The earliest wins a tie."""
        if self.last_step_only:
            return records[-1] if records else None
        merits = [(self.merit(record, metric), record) for record in records if self.admits(record)]
        known = [(merit, record) for merit, record in merits if merit is not None]
        return max(known, key=lambda pair: pair[0])[1] if known else None


def _not_above_training(record: Record) -> bool:
    return record["test_score"] <= record.get("first_train_score", -math.inf)


RULES = {
    rule.name: rule
    for rule in (
        Rule("train_domain", "training-domain validation", "val_score"),
        Rule("worst_group", "worst-group validation", "val_worst_group"),
        Rule("last", "last step", "val_score", last_step_only=True),
        Rule("oracle", "oracle, last step", "oracle_score", sees_test_data=True, last_step_only=True),
        Rule("test_domain", "best checkpoint on test-domain validation", "oracle_score", sees_test_data=True),
        Rule(
            "inco_cmnist",
            "best test accuracy not above training accuracy",
            "test_score",
            sees_test_data=True,
            admits=_not_above_training,
        ),
    )
}


def find_rule(name: str) -> Rule:
    return RULES[match_name("selection rule", name, RULES)]
