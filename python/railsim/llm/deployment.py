"""How a model is laid out on GPUs for serving."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from railsim._base.checks import instance_of, one_of, shown, true_or_false, whole_number
from railsim._base.choices import CachePrecision, EngineName, ServingDispatch, WeightPrecision
from railsim._base.display import Summarized
from railsim._base.divisors import largest_divisor, must_divide
from railsim._base.errors import InputError
from railsim.hardware.catalogue import MAX_GPUS
from railsim.llm.engines import engine_names
from railsim.llm.model import Model

MAX_TP = 1024
PREFILL_FIELDS = ("tp", "ep", "attention_dp", "replicas", "dispatch", "step_tokens", "max_batch")
"""What a prefill pool chooses for itself. A table has them as `prefill_tp` and so on."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Deployment(Summarized):
    """Replicas of a model, and perhaps a second pool that prefills for them.

    Attributes:
        tp: The GPUs of one replica. They split attention's heads and every MLP.
        ep: The groups among which the routed experts are shared out. Each expert is split over the
            `tp / ep` GPUs of its group. Unset, it is as large as can be under `attention_dp`, and
            otherwise 1.
        attention_dp: Each GPU attends to its own requests, with a whole copy of all but the routed
            experts.
        precision: Of the weights. An MoE model in four bits keeps all but its routed experts in
            BF16, and every model keeps its embedding and its head so.
        kv_precision: Of the KV cache. Unset, it is FP8 unless the weights are in BF16.
        software: The engine, a row of `data/serving_engines.csv`.
        dispatch: How tokens reach their experts. "all_gather" gives every GPU all the tokens.
            "all_to_all" is NCCL's. "deepep" is DeepEP V2, which keeps to the rails, and "deepep_v1"
            decodes with the old kernels, which cross them. Unset, it is "deepep" for a wide replica
            under `attention_dp`, and otherwise "all_gather".
        step_tokens, max_batch: The most tokens in one step, and the most requests under way, for
            each replica or, under `attention_dp`, each GPU. Unset, they are the engine's.
        prefill: A separate pool for prompts. It takes the precisions and the software of this one.

    Example:
        >>> prefill = rs.Deployment(tp=8, replicas=4)
        >>> rs.Deployment(tp=16, attention_dp=True, replicas=2, prefill=prefill).n_gpus
        64
    """

    tp: int = 1
    ep: int | None = None
    attention_dp: bool = False
    replicas: int = 1
    precision: WeightPrecision = "fp8"
    kv_precision: CachePrecision | None = None
    software: EngineName = "sglang"
    dispatch: ServingDispatch | None = None
    step_tokens: int | None = None
    max_batch: int | None = None
    prefill: "Deployment | None" = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "tp": whole_number("tp", self.tp, most=MAX_TP),
            "attention_dp": true_or_false("attention_dp", self.attention_dp),
            "replicas": whole_number("replicas", self.replicas, most=MAX_GPUS),
            "precision": one_of("precision", self.precision, get_args(WeightPrecision)),
            "software": one_of("software", self.software, engine_names()),
        }
        for name, least in {"ep": 1, "step_tokens": 128, "max_batch": 1}.items():
            if (count := getattr(self, name)) is not None:
                checked[name] = whole_number(name, count, least=least, most=2**20)
        for name, choices in {"kv_precision": CachePrecision, "dispatch": ServingDispatch}.items():
            if (choice := getattr(self, name)) is not None:
                checked[name] = one_of(name, choice, get_args(choices))
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        must_divide("ep", self.ep or 1, self.tp, f"the tp={self.tp} GPUs of a replica")
        if self.prefill is not None and check_deployment(self.prefill, "prefill").prefill:
            raise InputError("The prefill pool has a prefill pool of its own. Leave that out.")

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Deployment":
        """The deployment in a row of `best_deployments`. Other columns are passed over."""
        if not isinstance(row, Mapping) or "replicas" not in row:
            raise InputError(
                f"{shown('row', row)} holds no deployment. Use table.row(0, named=True)."
            )
        names = [field.name for field in dataclasses.fields(cls)]
        own = {name: row[name] for name in names if row.get(name) is not None}
        if row.get("prefill_replicas"):
            prefill = {name: row.get(f"prefill_{name}") for name in PREFILL_FIELDS}
            own["prefill"] = cls.from_row(prefill)
        return cls(**own)

    def as_row(self) -> dict[str, Any]:
        """Its fields as the columns of a table, from which `from_row` makes it again."""
        own = {name: value for name, value in vars(self).items() if name != "prefill"}
        return own | {
            f"prefill_{name}": getattr(self.prefill, name, None) for name in PREFILL_FIELDS
        }

    @property
    def n_gpus(self) -> int:
        """Of both pools."""
        return self.tp * self.replicas + (self.prefill.n_gpus if self.prefill else 0)

    @property
    def workers(self) -> int:
        """How many parts of a replica have their own requests and their own cache."""
        return self.tp if self.attention_dp else 1

    @property
    def attention_tp(self) -> int:
        """The GPUs that split one request's attention."""
        return self.tp // self.workers

    @property
    def label(self) -> str:
        """A short name, such as "2 × dp16 ep16, prefill 4 × tp8"."""
        own = f"{self.replicas} × {'dp' if self.attention_dp else 'tp'}{self.tp}"
        if (self.ep or 1) > 1:
            own += f" ep{self.ep}"
        if self.dispatch:
            own += f" {self.dispatch}"
        return f"{own}, prefill {self.prefill.label}" if self.prefill else own

    def pools(self, model: Model) -> list["Deployment"]:
        """The pool that decodes and then any that prefills, each by itself and checked."""
        cache: CachePrecision = self.kv_precision or ("bf16" if self.precision == "bf16" else "fp8")
        shared: dict[str, Any] = {"precision": self.precision, "software": self.software}
        return [
            replace(pool, ep=pool._ep_for(model), kv_precision=cache, prefill=None, **shared)
            for pool in (self, self.prefill)
            if pool
        ]

    def _ep_for(self, model: Model) -> int:
        if model.experts and model.heads % self.attention_tp:
            raise InputError(
                f"tp={self.tp} does not divide the {model.heads} heads of {model.name}. Use a tp "
                "that does, or attention_dp=True."
            )
        must_divide("tp", self.attention_tp, model.heads, f"the {model.heads} heads")
        most = max(model.experts, 1)
        ep = self.ep or largest_divisor(self.workers, most)
        if ep > most:
            raise InputError(
                f"ep={ep} is more than the {model.experts} experts of {model.name}. Use {most} or "
                "less."
            )
        if self.dispatch not in (None, "all_gather") and ep != self.tp:
            raise InputError(
                f"dispatch={self.dispatch!r} sends tokens to whole experts. Use a model with "
                f"experts and ep={self.tp}, or dispatch='all_gather'."
            )
        return ep

    def _title(self) -> str:
        return f"{self.label}: {self.n_gpus:,} GPUs"

    def _facts(self) -> dict[str, str]:
        names = ("precision", "kv_precision", "software", "step_tokens", "max_batch")
        return {name: str(value) for name in names if (value := getattr(self, name))}


def check_deployment(given: object, name: str = "deployment") -> Deployment:
    return instance_of(name, given, Deployment, "rs.Deployment")
