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
from railsim.llm.model import Model

MAX_TP = 1024
_PREFILL_FIELDS = ("tp", "ep", "attention_dp", "replicas", "dispatch", "step_tokens", "max_batch")
"""The fields in which a prefill pool may differ. Tables name them `prefill_tp` and so on."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Deployment(Summarized):
    """The replicas that serve a model, with an optional second pool that prefills for them.

    Pass a deployment to `serve`, or let `best_deployments` search for one. All arguments are
    keywords. A worker is a part of a replica that has separate requests and a separate KV cache.
    It is the whole replica, or a single GPU under `attention_dp`.

    Attributes:
        tp: The number of GPUs in one replica. They split the attention heads and every MLP.
        ep: The number of groups that the routed experts are divided among. It must divide `tp`,
            and the `tp / ep` GPUs of a group split each of the group's experts. If `ep` does not
            divide the experts, copies of some experts fill the gaps. The default is the largest
            possible value under `attention_dp`, and 1 otherwise.
        attention_dp: Whether each GPU runs attention for separate requests. Each GPU then holds a
            whole copy of the model, except for the routed experts.
        replicas: The number of copies of the model.
        precision: The format of the weights, which is "bf16", "fp8", "fp4" or "int4". The
            embedding and the output head always stay in BF16. In an MoE model, the four-bit
            formats apply only to the routed experts. A GPU without FP4 units widens four-bit
            weights and computes in BF16.
        kv_precision: The format of the KV cache, which is "bf16" or "fp8". The default is BF16 if
            the weights are in BF16, and FP8 otherwise.
        software: The serving engine, which is "sglang", "vllm" or "trtllm" (TensorRT-LLM).
        dispatch: How tokens reach their experts.

            - "all_gather" gives every GPU all the tokens.
            - "all_to_all" is NCCL's all-to-all, in BF16.
            - "deepep" is DeepEP V2, whose traffic stays on the rails.
            - "deepep_v1" decodes with V1's low-latency kernels, which send across rails.

            The default is "all_gather", except for wide replicas. A replica is wide if it has
            `attention_dp`, and `ep` equals `tp` and exceeds either a domain or the number of
            experts that a token picks. Wide replicas take "deepep" on NVIDIA's GPUs, and
            "all_to_all" on other vendors' GPUs.
        step_tokens: The most tokens that a worker processes in one step. The default is the
            serving engine's.
        max_batch: The most requests that a worker runs at once. The default is the serving
            engine's.
        prefill: A separate pool that processes the prompts and sends their KV caches to this
            pool. It uses this pool's precisions and software. By default the same replicas
            prefill and decode.
        n_gpus: The number of GPUs in both pools together.
        label: A short name, such as "2 × dp16 ep16, prefill 4 × tp8".

    Example:
        >>> prefill = rs.Deployment(tp=8, replicas=4)
        >>> deployment = rs.Deployment(tp=16, attention_dp=True, replicas=2, prefill=prefill)
        >>> deployment.label, deployment.n_gpus
        ('2 × dp16, prefill 4 × tp8', 64)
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

    _internal = ("as_row", "attention_tp", "pools", "workers")

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "tp": whole_number("tp", self.tp, most=MAX_TP),
            "attention_dp": true_or_false("attention_dp", self.attention_dp),
            "replicas": whole_number("replicas", self.replicas, most=MAX_GPUS),
            "precision": one_of("precision", self.precision, get_args(WeightPrecision)),
            "software": one_of("software", self.software, get_args(EngineName)),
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
            raise InputError(
                "prefill has a prefill pool of its own, but a deployment has at most two pools. "
                "Leave out the inner prefill."
            )

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Deployment":
        """Makes the deployment that a row of `best_deployments` describes.

        Args:
            row: The row as a dict, from `table.row(0, named=True)`. Columns such as `prefill_tp`
                describe the prefill pool. Columns that name no field are ignored.

        Returns:
            The deployment, which `serve` takes.

        Example:
            >>> row = {"tp": 8, "replicas": 2, "prefill_tp": 4, "prefill_replicas": 1}
            >>> rs.Deployment.from_row(row).label
            '2 × tp8, prefill 1 × tp4'
        """
        if not isinstance(row, Mapping) or "replicas" not in row:
            raise InputError(
                f"{shown('row', row)} holds no deployment. Use table.row(0, named=True)."
            )
        names = [field.name for field in dataclasses.fields(cls)]
        fields = {name: row[name] for name in names if row.get(name) is not None}
        if row.get("prefill_replicas"):
            prefill_row = {name: row.get(f"prefill_{name}") for name in _PREFILL_FIELDS}
            fields["prefill"] = cls.from_row(prefill_row)
        return cls(**fields)

    def as_row(self) -> dict[str, Any]:
        """Returns the fields as a table's row, which `from_row` reads back."""
        row = {name: value for name, value in vars(self).items() if name != "prefill"}
        return row | {
            f"prefill_{name}": getattr(self.prefill, name, None) for name in _PREFILL_FIELDS
        }

    @property
    def n_gpus(self) -> int:
        """The number of GPUs in both pools together."""
        return self.tp * self.replicas + (self.prefill.n_gpus if self.prefill else 0)

    @property
    def workers(self) -> int:
        """The number of parts of a replica that have separate requests and separate KV caches."""
        return self.tp if self.attention_dp else 1

    @property
    def attention_tp(self) -> int:
        """The number of GPUs that split one request's attention."""
        return self.tp // self.workers

    @property
    def label(self) -> str:
        """A short name, such as "2 × dp16 ep16, prefill 4 × tp8"."""
        label = f"{self.replicas} × {'dp' if self.attention_dp else 'tp'}{self.tp}"
        if (self.ep or 1) > 1:
            label += f" ep{self.ep}"
        if self.dispatch:
            label += f" {self.dispatch}"
        return f"{label}, prefill {self.prefill.label}" if self.prefill else label

    def pools(self, model: Model) -> list["Deployment"]:
        """Returns the decode pool, and then any prefill pool, as separate deployments.

        Each pool is checked against the model, and has `ep` and `kv_precision` filled in.
        """
        default_cache: CachePrecision = "bf16" if self.precision == "bf16" else "fp8"
        return [
            replace(
                pool,
                ep=pool._checked_ep(model),
                precision=self.precision,
                kv_precision=self.kv_precision or default_cache,
                software=self.software,
                prefill=None,
            )
            for pool in (self, self.prefill)
            if pool
        ]

    def _checked_ep(self, model: Model) -> int:
        """Returns `ep` or its default, after checking that the pool can split the model."""
        if model.experts and model.heads % self.attention_tp:
            raise InputError(
                f"tp={self.tp} does not divide the {model.heads} heads of {model.name}. Use a tp "
                "that does, or attention_dp=True."
            )
        must_divide("tp", self.attention_tp, model.heads, f"the {model.heads} heads")
        largest_ep = max(model.experts, 1)
        ep = self.ep or largest_divisor(self.workers, largest_ep)
        if ep > largest_ep:
            raise InputError(
                f"ep={ep} is more than the {model.experts} experts of {model.name}. "
                f"Use {largest_ep} or less."
            )
        if self.dispatch not in (None, "all_gather") and ep != self.tp:
            raise InputError(
                f"dispatch={self.dispatch!r} needs each GPU to hold whole experts. Use a model "
                f"with experts and ep={self.tp}, or dispatch='all_gather'."
            )
        return ep

    def _title(self) -> str:
        return f"{self.label}: {self.n_gpus:,} GPUs"

    def _facts(self) -> dict[str, str]:
        names = ("precision", "kv_precision", "software", "step_tokens", "max_batch")
        return {name: str(value) for name in names if (value := getattr(self, name))}


def check_deployment(value: object, name: str = "deployment") -> Deployment:
    return instance_of(name, value, Deployment, "rs.Deployment")
