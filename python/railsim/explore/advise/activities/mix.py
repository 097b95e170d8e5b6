"""One workload, made of training, serving and jobs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from railsim._base.checks import finite_number, is_list, shown
from railsim._base.errors import InputError
from railsim._base.toml_files import with_known_keys
from railsim.explore.advise.activities.activity import Activity
from railsim.llm.model import Model, as_model

Models = Model | str | Iterable[Model | str] | Mapping[Any, float]
HOUR = 3600


@dataclass(frozen=True, eq=False)
class Mix:
    """Each activity has the whole cluster in turn."""

    amounts: Mapping[Activity, float]
    """The units of work of each activity."""
    shares: Mapping[str, float]
    """Of the reference's time, by kind of activity."""
    output: float
    """What all the work comes to, in `unit`."""
    unit: str = "tokens"
    """Or else the hours of one GPU of the reference."""

    @property
    def measure(self) -> str:
        """The column by which designs are ranked."""
        return "tokens_per_dollar" if self.unit == "tokens" else "work_per_dollar"

    @property
    def verb(self) -> str:
        if self.unit != "tokens":
            return "does the most work"
        return f"{'serves' if 'serving' in self.shares else 'trains'} the most tokens"

    def balanced(self, seconds: Mapping[Activity, float], gpus: int, unit: str) -> "Mix":
        """Scales each kind to its share, given the seconds that a unit takes on the reference.

        The first kind keeps its amounts.
        """
        spent = dict.fromkeys(self.shares, 0.0)
        for activity, amount in self.amounts.items():
            spent[activity.kind] += amount * seconds[activity]
        first = next(iter(self.shares))
        total = spent[first] / self.shares[first]
        amounts = {
            activity: amount * self.shares[activity.kind] * total / spent[activity.kind]
            for activity, amount in self.amounts.items()
        }
        return replace(self, amounts=amounts, output=total * gpus / HOUR, unit=unit)


def check_models(models: Models) -> dict[Model, float]:
    """One model, a list of them in equal shares, or a dict of their shares of the tokens."""
    if isinstance(models, Mapping):
        weights = [
            (model, finite_number("a model's share", share)) for model, share in models.items()
        ]
    else:
        weights = [(model, 1.0) for model in (models if is_list(models) else [models])]
    if not (total := sum(weight for _, weight in weights)):
        raise InputError(f"{shown('model', models)} holds no model with a share. Give one.")
    shares: dict[Model, float] = {}
    for model, weight in ((as_model(model), weight) for model, weight in weights if weight):
        shares[model] = shares.get(model, 0.0) + weight / total
    return shares


def check_shares(shares: Mapping[str, float] | None, kinds: list[str]) -> dict[str, float]:
    """Equal by default. A kind with a share of 0 is left out."""
    given = (
        dict.fromkeys(kinds, 1.0) if shares is None else with_known_keys("shares", shares, kinds)
    )
    if missing := [kind for kind in kinds if kind not in given]:
        raise InputError(f"shares has nothing for {missing[0]!r}. Give each of {kinds} a share.")
    weights = {kind: finite_number(f"shares[{kind!r}]", given[kind], most=1e12) for kind in kinds}
    if not (total := sum(weights.values())):
        raise InputError("The shares are all 0. Give at least one a share.")
    return {kind: weight / total for kind, weight in weights.items() if weight}
