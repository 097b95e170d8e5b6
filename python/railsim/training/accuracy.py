"""The errors of predicted steps against published runs, on models that were left out of the fit."""

from functools import cache

import polars as pl

from railsim._base.columns import Floats
from railsim._base.notes import EvidenceNote
from railsim._base.resources import data_table
from railsim.llm.model import Model

RUN_GROUP_COLUMNS = ("software", "model", "hardware", "precision")
"""Many published runs are near repeats, so runs that agree in these columns count as one group."""
_KIND_IN_WORDS = {"moe": "MoE steps", "megatron": "dense Megatron steps", "fsdp": "FSDP steps"}


def step_kind(model: Model, software: str) -> str:
    """Returns the kind under which a step's error is reported: "moe", or else its software."""
    return "moe" if model.experts else software


def median_errors(errors: pl.DataFrame, column: str = "error") -> pl.DataFrame:
    """For each kind of step, takes the median over groups of each group's median absolute error."""
    groups = errors.group_by("kind", *RUN_GROUP_COLUMNS).agg(
        pl.col(column).abs().median(), runs=pl.len()
    )
    return (
        groups.group_by("kind").agg(pl.sum("runs"), pl.median(column), groups=pl.len()).sort("kind")
    )


@cache
def _median_left_out_error(kind: str) -> float:
    medians = median_errors(data_table("step_errors.csv"), "left_out")
    return float(medians.filter(kind=kind)["left_out"].item())


@cache
def left_out_errors(kind: str) -> Floats:
    """Returns the absolute relative error of each run of a kind, with its model out of the fit."""
    return data_table("step_errors.csv").filter(kind=kind)["left_out"].abs().to_numpy()


def accuracy_note(kind: str) -> EvidenceNote:
    steps = _KIND_IN_WORDS.get(kind, f"{kind} steps")
    return EvidenceNote(
        f"Against published runs of models that were left out of railsim's fit, {steps} had a "
        f"median error of {_median_left_out_error(kind):.0%}."
    )
