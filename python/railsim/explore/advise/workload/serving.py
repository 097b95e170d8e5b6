"""Times the serving of one model for the advisor. A unit of this work is an output token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from railsim._base.choices import TrainingPrecision
from railsim._base.columns import Floats, Ints, floats
from railsim._base.errors import InputError, NoRouteError
from railsim._base.toml_files import with_known_keys
from railsim._base.units import format_time, parse_time
from railsim.explore.advise.workload.part import PartTiming, ShortlistedConfig, WorkloadPart
from railsim.fabric import Cluster
from railsim.fabric.reach import rails_meet
from railsim.llm.model import Model, as_model
from railsim.serving import Deployment, request_mix
from railsim.serving.candidates import DeploymentQuery, candidate_deployments
from railsim.serving.notes import left_out_serving_errors
from railsim.serving.placement import usable_gpus
from railsim.serving.search import LoadTestedDeployment, load_test, sampled_lengths
from railsim.serving.steps import StatedRates
from railsim.tenancy.reference import non_blocking_cluster
from railsim.training.experts import expert_routing
from railsim.workloads import Settings, Simulator

ServingLike = Model | str | Mapping[str, Any]
_DEPLOYMENT_OPTIONS = ("precision", "kv_precision", "software")
# A replica's speed does not depend on the number of replicas, so the search for deployments needs
# no more GPUs than the widest replica has.
_MAX_SEARCHED_GPUS = 256


@dataclass(frozen=True, eq=False)
class ServingPart(WorkloadPart):
    """One model to serve within limits on latency. Its configuration is a `Deployment`."""

    kind: ClassVar[str] = "serving"
    model: Model
    input_tokens: Ints
    output_tokens: Ints
    ttft: float
    tpot: float
    template: Deployment
    """Holds the precisions and the software that every deployment has."""

    @staticmethod
    def checked(serving: ServingLike, precision: TrainingPrecision | None) -> "ServingPart":
        options = with_known_keys(
            "serving",
            serving if isinstance(serving, Mapping) else {"model": serving},
            ["model", "requests", "ttft", "tpot", *_DEPLOYMENT_OPTIONS],
        )
        if "model" not in options:
            raise InputError("serving names no model. Add one, as in {'model': 'deepseek-v3'}.")
        model = as_model(options["model"])
        requests = options["requests"] if "requests" in options else request_mix()
        input_tokens, output_tokens = sampled_lengths(requests)
        deployment_options: dict[str, Any] = {"precision": precision or "fp8"}
        deployment_options |= {key: options[key] for key in _DEPLOYMENT_OPTIONS if key in options}
        return ServingPart(
            model,
            input_tokens,
            output_tokens,
            ttft=parse_time("ttft", options.get("ttft", "2s")),
            tpot=parse_time("tpot", options.get("tpot", "50ms")),
            template=Deployment(**deployment_options),
        )

    def shortlist(self, cluster: Cluster, settings: Settings) -> list[ShortlistedConfig]:
        """Finds the best deployment, the best on the rails, and the best within a domain."""
        sample = non_blocking_cluster(cluster.domain, min(cluster.n_gpus, _MAX_SEARCHED_GPUS))
        query = self._query(sample, Settings(seed=settings.seed))
        runs = sorted(
            load_test(query, candidate_deployments(query)), key=_tokens_per_second, reverse=True
        )
        on_rails = [run for run in runs if not _crosses_rails(run.deployment)]
        in_one_domain = [
            run for run in on_rails if _widest_replica(run.deployment) <= cluster.domain.size
        ]
        scale = cluster.n_gpus / sample.n_gpus
        seconds_per_token = {
            run.deployment: 1 / (_tokens_per_second(run) * scale)
            for run in (*runs[:1], *on_rails[:1], *in_one_domain[:1])
        }
        return [
            ShortlistedConfig(deployment, seconds)
            for deployment, seconds in seconds_per_token.items()
        ]

    def time_with(self, cluster: Cluster, settings: Settings, config: Deployment) -> PartTiming:
        gpus = usable_gpus(cluster)
        if _crosses_rails(config) and not rails_meet(cluster, gpus):
            raise NoRouteError("DeepEP V1 sends across rails, and this network does not join them.")
        deployment = _scaled_to(config, len(gpus))
        [run] = load_test(self._query(cluster, settings), [deployment])
        return PartTiming(
            seconds=floats([1 / _tokens_per_second(run)]),
            config=config,
            label=deployment.label,
            goodput=1.0,
            notes=tuple(run.notes),
            idle_gpus=cluster.n_gpus - deployment.n_gpus,
            metrics={"tokens_per_second": _tokens_per_second(run)},
            choices={"precision": deployment.precision},
        )

    def validation_errors(self) -> Floats:
        return left_out_serving_errors("tokens_per_second")

    def __str__(self) -> str:
        return (
            f"{self.model.name} in {self.template.precision.upper()} under "
            f"{self.template.software}, with prompts of {np.mean(self.input_tokens):,.0f} tokens "
            f"and answers of {np.mean(self.output_tokens):,.0f}, within {format_time(self.ttft)} "
            f"for the first token and {format_time(self.tpot)} for each further token"
        )

    def _query(self, cluster: Cluster, settings: Settings) -> DeploymentQuery:
        return DeploymentQuery(
            simulator=Simulator(cluster, settings),
            model=self.model,
            routing=expert_routing(self.model, skew=0.0, limit=None, seed=settings.seed),
            rates=StatedRates.checked(0.0, 0.0),
            common=self.template,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            ttft=self.ttft,
            tpot=self.tpot,
        )


def _tokens_per_second(run: LoadTestedDeployment) -> float:
    return max(point.tokens_per_second for point in run.points)


def _crosses_rails(deployment: Deployment) -> bool:
    return deployment.dispatch == "deepep_v1"


def _widest_replica(deployment: Deployment) -> int:
    """Returns the GPUs of a decoding replica or of a prefill replica, whichever has more."""
    return max(deployment.tp, deployment.prefill.tp if deployment.prefill else 1)


def _scaled_to(deployment: Deployment, gpus: int) -> Deployment:
    """Fills so many GPUs with replicas, and keeps the ratio of prefill to decoding."""
    replicas = max(deployment.replicas * gpus // deployment.n_gpus, 1)
    prefill = deployment.prefill
    if not prefill:
        return replace(deployment, replicas=replicas)
    gpus_for_prefill = gpus - replicas * deployment.tp
    prefill = replace(prefill, replicas=max(gpus_for_prefill // prefill.tp, 1))
    return replace(deployment, replicas=replicas, prefill=prefill)
