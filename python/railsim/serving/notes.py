"""Writes the notes on what a deployment's figures rest on."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import polars as pl

from railsim._base.choices import EngineName
from railsim._base.columns import Floats, Ints
from railsim._base.notes import EvidenceNote, ProblemNote, merge_notes
from railsim._base.resources import data_table
from railsim.fabric import Cluster
from railsim.fabric.reach import rails_meet
from railsim.llm.inference import Inference
from railsim.serving.steps import ServingPool
from railsim.serving.traffic import chosen_dispatch

SCORED_FIGURES = ("tpot", "tokens_per_second", "ttft")
"""The figures that published points report, and on which the model is scored."""
ENGINE_TITLES: dict[EngineName, str] = {
    "sglang": "SGLang",
    "vllm": "vLLM",
    "trtllm": "TensorRT-LLM",
}


@cache
def left_out_serving_errors(figure: str) -> Floats:
    """Returns each published point's absolute relative error in one of `SCORED_FIGURES`.

    Each error comes from a fit that left out the point's family of models.
    """
    return data_table("serving_errors.csv")[figure].drop_nulls().abs().to_numpy()


def deployment_notes(
    cluster: Cluster, pools: list[ServingPool], gpus: list[Ints]
) -> tuple[str, ...]:
    """Returns the notes on pools whose replicas are on these GPUs, whatever the requests."""
    decode = pools[0]
    used_gpus = np.concatenate(gpus, axis=None)
    notes = [*cluster.notes_on(used_gpus), *decode.inference.model.notes, *decode.rates.notes]
    for pool, replicas in zip(pools, gpus, strict=True):
        notes += _traffic_notes(cluster, pool, replicas)
    spans_domains = np.ptp(cluster.fabric.domain_of[used_gpus]) > 0
    if len(pools) > 1 and spans_domains and not rails_meet(cluster, used_gpus):
        notes.append(
            "railsim assumes that KV caches stay on their rails, as they do in Mooncake with "
            "MC_ENABLE_DEST_DEVICE_AFFINITY."
        )
    return merge_notes(notes, [_accuracy_note(decode.inference)])


def _traffic_notes(cluster: Cluster, pool: ServingPool, replicas: Ints) -> Iterator[str]:
    """Yields the notes on a pool's traffic, if any of its replicas spans several domains."""
    if not np.ptp(cluster.fabric.domain_of[replicas], axis=1).any():
        return
    yield EvidenceNote("No measurement backs the effect of the network's topology on serving.")
    dispatch = chosen_dispatch(pool.inference, cluster)
    if dispatch == "deepep":
        yield EvidenceNote(
            "No measurement backs DeepEP V2, so railsim gives it the measured speeds of DeepEP "
            "V1's training kernels."
        )
    if dispatch == "deepep_v1" and pool.decodes and not rails_meet(cluster, replicas.ravel()):
        yield ProblemNote(
            "railsim lets DeepEP V1 forward traffic between rails, which the real library does "
            "not do."
        )
    if dispatch.startswith("deepep") and cluster.faults:
        yield (
            "railsim assumes that DeepEP works around the faults, through another GPU's NIC if "
            "necessary."
        )


def _accuracy_note(inference: Inference) -> EvidenceNote:
    """Says how many published points back this GPU and engine, and how large the errors were."""
    gpu = inference.kernels.gpu.name
    software = inference.pool.software
    setting = f"{ENGINE_TITLES[software]} on the {gpu.upper()}"
    engines = _engines_of_points_on(gpu)
    if count := engines.count(software):
        points = "1 published point" if count == 1 else f"{count:,} published points"
        evidence = f"Serving with {setting} is checked against {points}."
    elif engines:
        evidence = f"No measurement backs serving with {setting}, only with other engines."
    else:
        lender = inference.speeds.gpus.split()[0]
        evidence = (
            f"No measurement backs serving with {setting}, which borrows the serving constants of "
            f"the {lender.upper()}."
        )
    errors = {figure: np.median(left_out_serving_errors(figure)) for figure in SCORED_FIGURES}
    return EvidenceNote(
        f"{evidence} Over all GPUs and engines, the median error on models left out of the fit "
        f"was {errors['tpot']:.0%} in the time per token, {errors['tokens_per_second']:.0%} in "
        f"throughput and {errors['ttft']:.0%} in the time to the first token."
    )


@cache
def _engines_of_points_on(gpu: str) -> tuple[str, ...]:
    """Returns the serving engine of each published point that was measured on this GPU."""
    domains = data_table("domains.csv").filter(gpu=gpu)["name"].to_list()
    points = data_table("measured_serving.csv").filter(pl.col("domain").is_in(domains))
    return tuple(points["software"])
