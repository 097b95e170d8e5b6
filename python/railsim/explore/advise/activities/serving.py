"""One model served within limits on latency. A unit of its work is an output token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import InputError, NoRouteError
from railsim._base.toml_files import with_known_keys
from railsim._base.units import format_time, parse_time
from railsim.explore.advise.activities.activity import Activity, Lead, Timing
from railsim.fabric import Cluster
from railsim.fabric.reach import rails_meet
from railsim.llm.model import Model, as_model
from railsim.serving import Deployment, request_mix
from railsim.serving.candidates import Question, candidates
from railsim.serving.notes import left_out_errors
from railsim.serving.placement import usable_gpus
from railsim.serving.search import Loaded, lengths_of, loaded
from railsim.serving.steps import StatedRates
from railsim.tenancy.reference import non_blocking
from railsim.training.experts import routing_of
from railsim.workloads import Settings, Simulator

ServingLike = Model | str | Mapping[str, Any]
_OF_THE_ENGINE = ("precision", "kv_precision", "software")
# Replicas do not depend on how many there are, so a survey needs no more GPUs than the widest has.
_SURVEYED_GPUS = 256


@dataclass(frozen=True, eq=False)
class Serving(Activity):
    kind: ClassVar[str] = "serving"
    model: Model
    input_tokens: Ints
    output_tokens: Ints
    ttft: float
    tpot: float
    common: Deployment
    """Its precisions and its software hold for every deployment."""

    @staticmethod
    def checked(given: ServingLike, precision: str | None) -> "Serving":
        options = with_known_keys(
            "serving",
            given if isinstance(given, Mapping) else {"model": given},
            ["model", "requests", "ttft", "tpot", *_OF_THE_ENGINE],
        )
        if "model" not in options:
            raise InputError("serving names no model. Add one, as in {'model': 'deepseek-v3'}.")
        engine: dict[str, Any] = {"precision": precision or "fp8"}
        engine |= {name: options[name] for name in _OF_THE_ENGINE if name in options}
        return Serving(
            as_model(options["model"]),
            *lengths_of(options["requests"] if "requests" in options else request_mix()),
            ttft=parse_time("ttft", options.get("ttft", "2s")),
            tpot=parse_time("tpot", options.get("tpot", "50ms")),
            common=Deployment(**engine),
        )

    def survey(self, cluster: Cluster, settings: Settings) -> list[Lead]:
        """The best deployment, the best that keeps to the rails, and the best within a domain."""
        part = non_blocking(cluster.domain, min(cluster.n_gpus, _SURVEYED_GPUS))
        question = self._question(part, Settings(seed=settings.seed))
        found = sorted(loaded(question, candidates(question)), key=_tokens_per_second, reverse=True)
        on_rails = [one for one in found if not _crosses_rails(one.deployment)]
        narrow = [one for one in on_rails if _widest(one.deployment) <= cluster.domain.size]
        scale = cluster.n_gpus / part.n_gpus
        seconds = {
            one.deployment: 1 / (_tokens_per_second(one) * scale)
            for one in (*found[:1], *on_rails[:1], *narrow[:1])
        }
        return [Lead(*pair) for pair in seconds.items()]

    def timed(self, cluster: Cluster, settings: Settings, layout: Deployment) -> Timing:
        gpus = usable_gpus(cluster)
        if _crosses_rails(layout) and not rails_meet(cluster, gpus):
            raise NoRouteError("DeepEP V1 sends across rails, and this network does not join them.")
        deployment = _filling(layout, len(gpus))
        [run] = loaded(self._question(cluster, settings), [deployment])
        return Timing(
            seconds=floats([1 / _tokens_per_second(run)]),
            layout=layout,
            label=deployment.label,
            goodput=1.0,
            notes=tuple(run.notes),
            idle_gpus=cluster.n_gpus - deployment.n_gpus,
            figures={"tokens_per_second": _tokens_per_second(run)},
            choices={"precision": deployment.precision},
        )

    def errors(self) -> Floats:
        return left_out_errors("tokens_per_second")

    def __str__(self) -> str:
        return (
            f"{self.model.name} in {self.common.precision.upper()} under {self.common.software}, "
            f"with prompts of {np.mean(self.input_tokens):,.0f} tokens and answers of "
            f"{np.mean(self.output_tokens):,.0f}, within {format_time(self.ttft)} to the first "
            f"token and {format_time(self.tpot)} a token"
        )

    def _question(self, cluster: Cluster, settings: Settings) -> Question:
        return Question(
            simulator=Simulator(cluster, settings),
            model=self.model,
            routing=routing_of(self.model, skew=0.0, limit=None, seed=settings.seed),
            rates=StatedRates.checked(0.0, 0.0),
            common=self.common,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            ttft=self.ttft,
            tpot=self.tpot,
        )


def _tokens_per_second(run: Loaded) -> float:
    return max(point.tokens_per_second for point in run.points)


def _crosses_rails(deployment: Deployment) -> bool:
    return deployment.dispatch == "deepep_v1"


def _widest(deployment: Deployment) -> int:
    return max(deployment.tp, deployment.prefill.tp if deployment.prefill else 1)


def _filling(deployment: Deployment, gpus: int) -> Deployment:
    """As many replicas as fit on so many GPUs, with the two pools in the same proportion."""
    replicas = max(deployment.replicas * gpus // deployment.n_gpus, 1)
    if not (prefill := deployment.prefill):
        return replace(deployment, replicas=replicas)
    prefill = replace(prefill, replicas=max((gpus - replicas * deployment.tp) // prefill.tp, 1))
    return replace(deployment, replicas=replicas, prefill=prefill)
