"""Combines training, serving and jobs into one workload."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from railsim._base.checks import finite_number, is_list, shown
from railsim._base.errors import InputError
from railsim._base.toml_files import with_known_keys
from railsim.explore.advise.workload.part import WorkloadPart
from railsim.llm.model import Model, as_model

ModelsLike = Model | str | Iterable[Model | str] | Mapping[Any, float]
HOUR = 3600


@dataclass(frozen=True, eq=False)
class WorkloadMix:
    """A whole workload. Its parts run one after another, and each has the whole cluster."""

    amounts: Mapping[WorkloadPart, float]
    """The units of work in each part."""
    shares: Mapping[str, float]
    """The share of the time that each kind of part takes on the reference servers."""
    output: float
    """The total work, in `unit`."""
    unit: str = "tokens"
    """Either "tokens", or the hours of one GPU of the reference servers, such as "H100 hours"."""

    @property
    def ranking_column(self) -> str:
        return "tokens_per_dollar" if self.unit == "tokens" else "work_per_dollar"

    @property
    def winning_claim(self) -> str:
        """What the verdict says that the first design does for a dollar."""
        if self.unit != "tokens":
            return "does the most work"
        return f"{'serves' if 'serving' in self.shares else 'trains'} the most tokens"

    def scaled_to_shares(
        self, seconds_per_unit: Mapping[WorkloadPart, float], gpus: int, unit: str
    ) -> "WorkloadMix":
        """Scales the amounts so that each kind of part takes its share of the reference's time.

        The first kind keeps its amounts. The reference has so many `gpus`, and the output is
        counted in their hours.
        """
        seconds_by_kind = dict.fromkeys(self.shares, 0.0)
        for part, amount in self.amounts.items():
            seconds_by_kind[part.kind] += amount * seconds_per_unit[part]
        first_kind = next(iter(self.shares))
        total_seconds = seconds_by_kind[first_kind] / self.shares[first_kind]
        amounts = {
            part: amount * self.shares[part.kind] * total_seconds / seconds_by_kind[part.kind]
            for part, amount in self.amounts.items()
        }
        return replace(self, amounts=amounts, output=total_seconds * gpus / HOUR, unit=unit)


def check_models(models: ModelsLike) -> dict[Model, float]:
    """Returns each model's share of the tokens. The models of a list get equal shares."""
    if isinstance(models, Mapping):
        weights = [
            (model, finite_number("a model's share", share)) for model, share in models.items()
        ]
    else:
        weights = [(model, 1.0) for model in (models if is_list(models) else [models])]
    total = sum(weight for _, weight in weights)
    if not total:
        raise InputError(f"{shown('model', models)} holds no model with a share above 0. Add one.")
    shares: dict[Model, float] = {}
    for name_or_model, weight in weights:
        if weight:
            model = as_model(name_or_model)
            shares[model] = shares.get(model, 0.0) + weight / total
    return shares


def check_shares(shares: Mapping[str, float] | None, kinds: list[str]) -> dict[str, float]:
    """Returns shares that add up to 1, and are equal by default. A share of 0 is left out."""
    if shares is None:
        shares = dict.fromkeys(kinds, 1.0)
    by_kind = with_known_keys("shares", shares, kinds)
    if missing := [kind for kind in kinds if kind not in by_kind]:
        raise InputError(f"shares has nothing for {missing[0]!r}. Give each of {kinds} a share.")
    weights = {kind: finite_number(f"shares[{kind!r}]", by_kind[kind], most=1e12) for kind in kinds}
    total = sum(weights.values())
    if not total:
        raise InputError("The shares are all 0. Make at least one of them positive.")
    return {kind: weight / total for kind, weight in weights.items() if weight}
