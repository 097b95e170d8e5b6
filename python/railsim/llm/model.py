"""The shape of a transformer, and the catalogue of known ones."""

import dataclasses
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from railsim._base.checks import (
    is_list,
    one_of,
    shown,
    string,
    true_or_false,
    whole_number,
)
from railsim._base.columns import Bools
from railsim._base.display import Summarized
from railsim._base.divisors import must_divide
from railsim._base.errors import InputError
from railsim._base.resources import data_toml

# The largest value of each size, well above any real model.
_REQUIRED = {"layers": 10_000, "hidden": 2**20, "heads": 2**14, "seq_len": 2**26, "vocab": 2**24}
_OPTIONAL = dict.fromkeys(["ffn", "expert_ffn", "shared_ffn"], 2**23)
_OPTIONAL |= dict.fromkeys(["head_dim", "value_dim", "rope_dim", "q_rank", "kv_rank"], 2**20)
_OPTIONAL |= dict.fromkeys(["kv_heads", "experts", "top_k", "dense_layers"], 2**16)
_OPTIONAL |= {"window": 2**26, "attention_chunk": 2**26, "full_every": 10_000, "mtp_layers": 16}
_OPTIONAL |= {"extra_width": 2**23, "expert_groups": 2**16, "groups_per_token": 2**16}
_OPTIONAL |= {"indexer_heads": 2**14, "indexer_dim": 2**20, "state_size": 2**32}


@dataclass(frozen=True, kw_only=True, repr=False)
class Model(Summarized):
    """A decoder-only transformer: GPT-style unless `gated`, which makes it Llama-style.

    A size left at 0, and a switch left at None, takes the value usual for that style.

    Attributes:
        kv_heads: key and value heads; fewer than `heads` is grouped-query attention.
        ffn: width of a dense MLP.
        gated: the MLP has three matrices, not two.
        bias, tied_embeddings, learned_positions, dropout: on for GPT, off for Llama.
        experts, top_k, expert_ffn: routed experts in an MoE layer, how many a token visits,
            and the width of each.
        shared_ffn: total width of the experts that every token visits.
        dense_layers, moe_every: after the first `dense_layers`, the last of every `moe_every`
            layers has experts.
        kv_rank, q_rank, rope_dim, value_dim: latent attention, which `kv_rank` turns on.
            `head_dim` includes `rope_dim`.
        window, attention_chunk, full_every: a token attends to a sliding `window` of tokens, or
            within its chunk of the sequence. The last of every `full_every` layers attends to all.
        indexer_heads, indexer_dim: sparse attention. An indexer scores a key of this width for
            every earlier token, and picks the `window`. So a KV cache must keep them all.
        state_size: the numbers of a recurrent state, as in linear attention. In a KV cache it
            stands in place of the `window`.
        mtp_layers: layers of multi-token prediction. Each is like the last, with the head again.
        expert_groups, groups_per_token: the experts form equal groups, in order, and a token draws
            its own from only so many of those.
        extra_width: the outputs of one more projection of attention's input, as a mean over the
            layers. It stands for gates, indexers, and what linear attention has beyond softmax's.
        notes: where this shape only approximates the real model.
    """

    layers: int
    hidden: int
    heads: int
    seq_len: int
    vocab: int
    name: str = "model"
    kv_heads: int = 0
    head_dim: int = 0
    ffn: int = 0
    gated: bool = False
    bias: bool | None = None
    tied_embeddings: bool | None = None
    learned_positions: bool | None = None
    dropout: bool | None = None
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    dense_layers: int = 0
    moe_every: int = 1
    kv_rank: int = 0
    q_rank: int = 0
    rope_dim: int = 0
    value_dim: int = 0
    window: int = 0
    attention_chunk: int = 0
    full_every: int = 0
    indexer_heads: int = 0
    indexer_dim: int = 0
    state_size: int = 0
    mtp_layers: int = 0
    expert_groups: int = 0
    groups_per_token: int = 0
    extra_width: int = 0
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, most in (_REQUIRED | {"moe_every": 10_000}).items():
            self._set(name, whole_number(name, getattr(self, name), most=most))
        for name, most in _OPTIONAL.items():
            given = getattr(self, name)
            self._set(name, whole_number(name, 0 if given is None else given, least=0, most=most))
        self._set("name", str(self.name))
        notes = self.notes if is_list(self.notes) else [self.notes]
        self._set("notes", tuple(string("notes", note) for note in notes))
        self._set("gated", true_or_false("gated", self.gated))
        for name in ("bias", "tied_embeddings", "learned_positions", "dropout"):
            given = getattr(self, name)
            self._set(name, not self.gated if given is None else true_or_false(name, given))
        self._settle_attention()
        self._settle_mlp()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _settle_attention(self) -> None:
        if not self.head_dim:
            must_divide("heads", self.heads, self.hidden, f"hidden={self.hidden}")
        self._set("head_dim", self.head_dim or self.hidden // self.heads)
        self._set("value_dim", self.value_dim or self.head_dim)
        self._set("kv_heads", self.kv_heads or self.heads)
        must_divide("kv_heads", self.kv_heads, self.heads, f"the {self.heads} heads")
        whole_number("rope_dim", self.rope_dim, least=0, most=self.head_dim)
        if self.window and self.attention_chunk:
            raise InputError("window and attention_chunk both limit attention. Give one of them.")

    def _settle_mlp(self) -> None:
        self._set("ffn", self.ffn or (8 * self.hidden // 3 if self.gated else 4 * self.hidden))
        if self.experts:
            self._set("top_k", whole_number("top_k", self.top_k or 1, most=self.experts))
            self._set("expert_ffn", self.expert_ffn or self.ffn)
            whole_number("dense_layers", self.dense_layers, least=0, most=self.layers - 1)
            whole_number("moe_every", self.moe_every, most=self.layers - self.dense_layers)
        elif self.top_k or self.expert_ffn or self.shared_ffn:
            raise InputError("top_k, expert_ffn and shared_ffn describe experts. Give experts too.")
        if self.expert_groups or self.groups_per_token:
            groups = whole_number("expert_groups", self.expert_groups, most=self.experts)
            must_divide("expert_groups", groups, self.experts, f"the {self.experts} experts")
            least = -(-self.top_k * groups // self.experts)
            whole_number("groups_per_token", self.groups_per_token, least=least, most=groups)

    @property
    def has_experts(self) -> Bools:
        """For each layer, whether it is an MoE layer."""
        after_dense = np.arange(self.layers) - self.dense_layers
        chosen: Bools = (after_dense >= 0) & ((after_dense + 1) % self.moe_every == 0)
        return chosen & (self.experts > 0)

    @property
    def moe_layers(self) -> int:
        return (self.layers - self.dense_layers) // self.moe_every if self.experts else 0

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """Keys and values together."""
        return self.kv_heads * (self.head_dim + self.value_dim)

    @property
    def out_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def attention_matrices(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each projection; the output projection comes last."""
        h, out = self.hidden, (self.out_width, self.hidden)
        extra = [(h, self.extra_width)] if self.extra_width else []
        if not self.kv_rank:
            return [*extra, (h, self.q_width + self.kv_width), out]
        query = [(h, self.q_rank), (self.q_rank, self.q_width)]
        unfolded = self.kv_width - self.kv_heads * self.rope_dim
        keys = [(h, self.kv_rank + self.rope_dim), (self.kv_rank, unfolded)]
        return [*extra, *(query if self.q_rank else [(h, self.q_width)]), *keys, out]

    def mlp_matrices(self, width: int) -> list[tuple[int, int]]:
        up = 2 * width if self.gated else width
        return [(self.hidden, up), (width, self.hidden)] if width else []

    def _count(self, matrices: list[tuple[int, int]]) -> int:
        return sum((inputs + bool(self.bias)) * outputs for inputs, outputs in matrices)

    @property
    def _attention_parameters(self) -> int:
        norms = 2 * self.hidden * (1 + bool(self.bias)) + self.q_rank + self.kv_rank
        return self._count(self.attention_matrices) + norms

    @property
    def dense_layer_parameters(self) -> int:
        return self._attention_parameters + self._count(self.mlp_matrices(self.ffn))

    @property
    def moe_layer_parameters(self) -> int:
        """The parameters of an MoE layer, without its routed experts."""
        shared = self._count(self.mlp_matrices(self.shared_ffn))
        return self._attention_parameters + shared + self.hidden * self.experts

    @property
    def expert_parameters(self) -> int:
        return self._count(self.mlp_matrices(self.expert_ffn))

    @property
    def embedding_parameters(self) -> int:
        return (self.vocab + self.seq_len * bool(self.learned_positions)) * self.hidden

    @property
    def mtp_parameters(self) -> int:
        """Those of multi-token prediction, without its routed experts."""
        layer = self.moe_layer_parameters if self.has_experts[-1] else self.dense_layer_parameters
        return self.mtp_layers * (layer + 2 * self.hidden**2)

    def _parameters_with(self, experts: int) -> int:
        head = self.hidden * (1 + bool(self.bias) + (0 if self.tied_embeddings else self.vocab))
        dense = (self.layers - self.moe_layers) * self.dense_layer_parameters
        sparse = self.moe_layers * (self.moe_layer_parameters + experts * self.expert_parameters)
        routed = experts * self.expert_parameters * int(self.has_experts[-1])
        further = self.mtp_parameters + self.mtp_layers * routed
        return self.embedding_parameters + dense + sparse + head + further

    @property
    def parameters(self) -> int:
        return self._parameters_with(self.experts)

    @property
    def active_parameters(self) -> int:
        """The parameters that one token meets."""
        return self._parameters_with(self.top_k)

    @property
    def full_layers(self) -> int:
        """The layers that attend to all tokens, whatever the `window` or the chunk."""
        return self.layers // self.full_every if self.full_every else 0

    def attended_pairs(self, length: Any) -> Any:
        """The pairs of a token and a key in so long a sequence, as a mean over the layers."""
        local = every = length**2 / 2
        if self.window:
            local = every - np.maximum(length - self.window, 0) ** 2 / 2
        elif self.attention_chunk:
            rest = length % self.attention_chunk
            local = ((length - rest) * self.attention_chunk + rest**2) / 2
        return local + (every - local) * self.full_layers / self.layers

    @property
    def mean_keys(self) -> float:
        """How many tokens a token attends to, as a mean over the sequence and the layers."""
        return float(self.attended_pairs(float(self.seq_len))) / self.seq_len

    @property
    def score_flops(self) -> float:
        """A token's forward FLOPs in one layer's scores, those of later tokens included."""
        return 4.0 * self.mean_keys * (self.q_width + self.out_width)

    @property
    def layer_flops(self) -> tuple[float, float]:
        """A token's forward FLOPs in the matrices of a dense layer, and of an MoE layer."""

        def flops(matrices: list[tuple[int, int]]) -> float:
            return 2.0 * sum(inputs * outputs for inputs, outputs in matrices)

        routed = self.top_k * self.mlp_matrices(self.expert_ffn) + [(self.hidden, self.experts)]
        return (
            flops(self.attention_matrices + self.mlp_matrices(self.ffn)),
            flops(self.attention_matrices + self.mlp_matrices(self.shared_ffn) + routed),
        )

    @property
    def flops_per_token(self) -> float:
        """Forward and backward, without recomputation: the count behind MFU."""
        heads = 2.0 * self.hidden * (self.vocab + self.mtp_layers * (self.vocab + 2 * self.hidden))
        return 3 * (self.matrix_flops + self.attention_flops + heads)

    @property
    def matrix_flops(self) -> float:
        """A token's forward FLOPs in the matrices of all layers."""
        dense, sparse = self.layer_flops
        further = self.mtp_layers * (sparse if self.has_experts[-1] else dense)
        return (self.layers - self.moe_layers) * dense + self.moe_layers * sparse + further

    @property
    def projection_flops(self) -> float:
        """The part of `matrix_flops` that is attention's."""
        each = 2.0 * sum(inputs * outputs for inputs, outputs in self.attention_matrices)
        return (self.layers + self.mtp_layers) * each

    @property
    def attention_flops(self) -> float:
        """A token's forward FLOPs in the scores of all layers."""
        return (self.layers + self.mtp_layers) * self.score_flops

    def _title(self) -> str:
        return f"{self.name}: {self.parameters / 1e9:,.4g}B parameters"

    def _facts(self) -> dict[str, str]:
        keys = "latent keys and values" if self.kv_rank else f"{self.kv_heads} for keys and values"
        facts = {
            "layers": f"{self.layers} of width {self.hidden:,}",
            "attention": f"{self.heads} heads, {keys}",
            "MLP": f"{self.ffn:,} wide" + ", gated" * self.gated,
            "sequence": f"{self.seq_len:,} tokens from a vocabulary of {self.vocab:,}",
        }
        if self.experts:
            facts["experts"] = f"{self.top_k} of {self.experts} in {self.moe_layers} layers"
            if self.expert_groups:
                facts["experts"] += f", from {self.groups_per_token} of {self.expert_groups} groups"
            facts["active"] = f"{self.active_parameters / 1e9:,.4g}B parameters a token"
        return facts


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    """Each known model's `shape`, `published_parameters` and `source`."""
    return data_toml("models.toml")


def model(name: str, **changes: Any) -> Model:
    """A model of the catalogue, with its shape changed: `model("llama3-70b", seq_len=32_768)`."""
    known = catalogue()
    name = one_of("model", name, known)
    fields = [field.name for field in dataclasses.fields(Model)]
    changes = {one_of("field", field, fields): value for field, value in changes.items()}
    return Model(**{"name": name} | known[name]["shape"] | changes)


def as_model(given: object) -> Model:
    """A `Model`, or the one that a catalogue name stands for."""
    if isinstance(given, str):
        return model(given)
    if not isinstance(given, Model):
        raise InputError(
            f"{shown('model', given)} is no Model. Make one with rs.model or rs.read_model."
        )
    return given
