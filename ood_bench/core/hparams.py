"""Hyperparameters: dataclass fields with a default and, optionally, a range for random search."""

import math
from collections.abc import Callable, Mapping
from dataclasses import field, fields
from functools import cache
from random import Random
from typing import Any, TypeVar, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ood_bench.core.errors import UserError

T = TypeVar("T")
Distribution = Callable[[Random], Any]


def uniform(low: float, high: float) -> Distribution:
    """Uniform on [low, high]. Whole-number bounds give whole numbers."""
    whole = isinstance(low, int) and isinstance(high, int)
    return lambda random: (int if whole else float)(random.uniform(low, high))


def log_uniform(low: float, high: float) -> Distribution:
    """Uniform in the logarithm. Whole-number bounds give whole numbers."""
    whole = isinstance(low, int) and isinstance(high, int)
    return lambda random: (int if whole else float)(math.exp(random.uniform(math.log(low), math.log(high))))


def choice(*options: Any) -> Distribution:
    """One of the options, each as likely as the others."""
    return lambda random: random.choice(options)


def search(default: T, distribution: Distribution) -> T:
    """A dataclass field that takes `default`, or a draw from `distribution` under random search."""
    return field(default=default, metadata={"search": distribution})


def defaults_of(settings: Any) -> dict[str, Any]:
    return {item.name: getattr(settings(), item.name) for item in fields(settings)}


def ranges_of(settings: Any) -> dict[str, Distribution]:
    return {item.name: item.metadata["search"] for item in fields(settings) if "search" in item.metadata}


@cache
def _validators(settings: Any) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(settings, include_extras=True)
    finite = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    return {item.name: TypeAdapter(hints[item.name], config=finite) for item in fields(settings)}


def build(settings: Callable[..., T], values: Mapping[str, Any]) -> T:
    """The dataclass `settings`, filled with those of `values` that it has, each checked for its type."""
    checked = {}
    for name, validator in _validators(settings).items():
        if name in values:
            try:
                checked[name] = validator.validate_python(values[name])
            except ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Input ")
                raise UserError(f"{name} = {values[name]!r} is not valid: it {reason}.") from None
    return settings(**checked)
