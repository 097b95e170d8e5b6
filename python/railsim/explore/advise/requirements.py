"""What the user wants of a cluster."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from railsim._base.checks import is_list, number, shown
from railsim._base.errors import InputError
from railsim.explore.advise.shared_use import SharedUse
from railsim.llm.model import as_model
from railsim.pricing import Prices
from railsim.pricing.ownership import Ownership
from railsim.training import Model
from railsim.workloads import Settings

Models = Model | str | Iterable[Model | str] | Mapping[Any, float]


@dataclass(frozen=True)
class Requirements:
    mix: tuple[tuple[Model, float], ...]
    """Each model, with its share of the tokens. It is empty if there are jobs."""
    jobs: SharedUse | None
    global_batch: int
    tokens: float
    gpus: int | None
    budget: float
    power_cap: float
    relay: str | None
    prices: Prices
    ownership: Ownership
    settings: Settings = field(default_factory=Settings)
    queue_pairs: int | None = None
    faults: float = 0.0
    """The share of the network's parts that are dead at any time."""
    method: str = "simulate"
    """How steps are timed."""

    @property
    def measure(self) -> str:
        """The column by which designs are ranked."""
        return "work_per_dollar" if self.jobs else "tokens_per_dollar"


def mix_of(models: Models) -> tuple[tuple[Model, float], ...]:
    """One model, a list of them in equal shares, or a dict of their shares of the tokens."""
    if isinstance(models, Mapping):
        weights = [(model, number("a model's share", share)) for model, share in models.items()]
    elif is_list(models):
        weights = [(as_model(model), 1.0) for model in models]
    else:
        weights = [(models, 1.0)]
    if not (total := sum(weight for _, weight in weights)):
        raise InputError(f"{shown('model', models)} holds no model with a share. Give one.")
    return tuple((as_model(model), weight / total) for model, weight in weights if weight)
