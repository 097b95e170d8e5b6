"""The shape of a transformer, and the catalogue of known models."""

import dataclasses
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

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
from railsim._base.divisors import ceil_div, must_divide
from railsim._base.errors import InputError
from railsim._base.resources import data_toml

# The largest accepted value of each size, which is well above that of any real model.
_POSITIVE_SIZE_LIMITS = {
    "layers": 10_000,
    "hidden": 2**20,
    "heads": 2**14,
    "seq_len": 2**26,
    "vocab": 2**24,
    "moe_every": 10_000,
}
_OPTIONAL_SIZE_LIMITS = {
    **dict.fromkeys(["ffn", "expert_ffn", "shared_ffn", "extra_width"], 2**23),
    **dict.fromkeys(["head_dim", "value_dim", "rope_dim", "q_rank", "kv_rank"], 2**20),
    **dict.fromkeys(["kv_heads", "experts", "top_k", "dense_layers"], 2**16),
    **dict.fromkeys(["expert_groups", "groups_per_token"], 2**16),
    **dict.fromkeys(["window", "attention_chunk"], 2**26),
    "full_every": 10_000,
    "mtp_layers": 16,
    "indexer_heads": 2**14,
    "indexer_dim": 2**20,
    "state_size": 2**32,
}


class MatrixShape(NamedTuple):
    """The shape of a weight matrix."""

    inputs: int
    outputs: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Model(Summarized):
    """The shape of a decoder-only transformer.

    `rs.model` has well-known models, and `read_model` reads a Hugging Face config. Call this class
    to describe any other model. All arguments are keywords, and the first five attributes are
    required. The model is GPT-style by default, and Llama-style with `gated=True`. A size that is
    left at 0 takes the default given below, or else turns its feature off.

    Attributes:
        layers: The number of transformer layers.
        hidden: The width of a token's hidden state.
        heads: The number of attention heads for queries.
        seq_len: The number of tokens in a training sequence.
        vocab: The number of tokens in the vocabulary.
        name: The name that results and messages show.
        kv_heads: The number of heads for keys and values. The default is `heads`, and fewer give
            grouped-query attention.
        head_dim: The width of one head's query and key, including `rope_dim`. The default is
            `hidden / heads`.
        ffn: The inner width of a dense MLP. The default is 4 × `hidden`, or 8/3 × `hidden` if the
            MLP is gated.
        gated: Whether each MLP has a gate, as in SwiGLU, and so has three matrices and not two.
        bias: Whether the matrices and the norms have biases. By default they do unless `gated`.
        tied_embeddings: Whether the output head shares its weights with the embedding. By default
            it does unless `gated`.
        learned_positions: Whether the model has a table of position embeddings. By default it
            does unless `gated`.
        dropout: Whether training uses dropout. By default it does unless `gated`.
        experts: The number of routed experts in each MoE layer, or 0 for a dense model.
        top_k: The number of routed experts that each token visits. With experts, the default is 1.
        expert_ffn: The inner width of one routed expert. With experts, the default is `ffn`.
        shared_ffn: The total inner width of the shared experts, which every token visits.
        dense_layers: The number of layers at the start of an MoE model that have no experts.
        moe_every: How often the later layers have experts. With 2, every second layer does,
            starting with the second.
        kv_rank: The width of the latent that keys and values are compressed to. A value above 0
            turns on multi-head latent attention.
        q_rank: The width of the latent that queries are compressed to under latent attention, or
            0 if they are not compressed.
        rope_dim: The part of `head_dim` that carries the rotary embedding under latent attention.
        value_dim: The width of one head's value. The default is `head_dim`.
        window: The number of earlier tokens that a token attends to under sliding-window or
            sparse attention.
        attention_chunk: The length of a chunk under chunked attention, in which a token attends
            only within its chunk. A model has either this or a `window`.
        full_every: How often a layer attends to all earlier tokens, despite `window` or
            `attention_chunk`. With 4, every fourth layer does, and with 0 no layer does.
        indexer_heads: The number of heads in the indexer of sparse attention.
        indexer_dim: The width of the indexer's keys. The indexer scores every earlier token and
            picks the best `window` of them, so a KV cache must keep all tokens.
        state_size: The number of elements in a layer's recurrent state, as in linear attention.
            In serving, layers without full attention store this state in place of a `window`.
        mtp_layers: The number of layers for multi-token prediction. Each has the shape of the
            model's last layer, and runs the output head again.
        expert_groups: The number of equal groups of consecutive experts, for group-limited routing.
        groups_per_token: The number of those groups from which a token may pick its experts.
        extra_width: The output width of one more projection of attention's input, averaged over
            the layers. It accounts for gates, indexers, and the extra weights of linear attention.
        notes: Sentences that say where this shape only approximates the real model.
        parameters: The total number of parameters.
        active_parameters: The number of parameters without the routed experts that a token skips.
        moe_layers: The number of layers that have experts.
        flops_per_token: The FLOPs to train on one token, forward and backward. MFU is based on
            this count, which includes masked attention scores but no recomputation.

    Example:
        >>> model = rs.Model(
        ...     layers=32, hidden=4096, heads=32, kv_heads=8, ffn=14_336, gated=True,
        ...     seq_len=8192, vocab=128_256,
        ... )
        >>> round(model.parameters / 1e9, 2)
        8.03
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

    _internal = (
        "attended_pairs",
        "attention_flops",
        "attention_matrices",
        "dense_layer_parameters",
        "embedding_parameters",
        "expert_parameters",
        "full_layers",
        "has_experts",
        "kv_width",
        "last_layer_has_experts",
        "matrix_flops",
        "mean_keys",
        "mlp_matrices",
        "moe_layer_parameters",
        "mtp_parameters",
        "out_width",
        "projection_flops",
        "q_width",
        "score_flops",
    )

    def __post_init__(self) -> None:
        for name, most in _POSITIVE_SIZE_LIMITS.items():
            self._set(name, whole_number(name, getattr(self, name), most=most))
        for name, most in _OPTIONAL_SIZE_LIMITS.items():
            size = getattr(self, name)
            self._set(name, whole_number(name, 0 if size is None else size, least=0, most=most))
        self._set("name", str(self.name))
        notes = self.notes if is_list(self.notes) else [self.notes]
        self._set("notes", tuple(string("notes", note) for note in notes))
        self._set("gated", true_or_false("gated", self.gated))
        for name in ("bias", "tied_embeddings", "learned_positions", "dropout"):
            value = getattr(self, name)
            self._set(name, not self.gated if value is None else true_or_false(name, value))
        self._complete_attention()
        self._complete_mlp()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _complete_attention(self) -> None:
        """Fills in the defaults of attention's sizes, and checks that they go together."""
        if not self.head_dim:
            must_divide("heads", self.heads, self.hidden, f"hidden={self.hidden}")
        self._set("head_dim", self.head_dim or self.hidden // self.heads)
        self._set("value_dim", self.value_dim or self.head_dim)
        self._set("kv_heads", self.kv_heads or self.heads)
        must_divide("kv_heads", self.kv_heads, self.heads, f"the {self.heads} heads")
        whole_number("rope_dim", self.rope_dim, least=0, most=self.head_dim)
        if self.window and self.attention_chunk:
            raise InputError("window and attention_chunk both limit attention. Give one of them.")

    def _complete_mlp(self) -> None:
        """Fills in the defaults of the MLPs' and experts' sizes, and checks them."""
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
            enough_for_top_k = ceil_div(self.top_k * groups, self.experts)
            whole_number(
                "groups_per_token", self.groups_per_token, least=enough_for_top_k, most=groups
            )

    @property
    def has_experts(self) -> Bools:
        """For each layer, whether it is an MoE layer."""
        position = np.arange(self.layers) - self.dense_layers
        is_moe_position: Bools = (position >= 0) & ((position + 1) % self.moe_every == 0)
        return is_moe_position & (self.experts > 0)

    @property
    def last_layer_has_experts(self) -> bool:
        """Whether the last layer has experts. The layers of multi-token prediction follow it."""
        return bool(self.has_experts[-1])

    @property
    def moe_layers(self) -> int:
        """The number of layers that have experts."""
        return (self.layers - self.dense_layers) // self.moe_every if self.experts else 0

    @property
    def full_layers(self) -> int:
        """The number of layers that `full_every` exempts from the window or the chunk."""
        return self.layers // self.full_every if self.full_every else 0

    @property
    def q_width(self) -> int:
        """The width of a token's queries, over all heads."""
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """The width of a token's keys and values together, over all heads."""
        return self.kv_heads * (self.head_dim + self.value_dim)

    @property
    def out_width(self) -> int:
        """The width of the input to attention's output projection."""
        return self.heads * self.value_dim

    @property
    def attention_matrices(self) -> list[MatrixShape]:
        """The projections of one layer's attention. The output projection comes last."""
        hidden = self.hidden
        extra = [MatrixShape(hidden, self.extra_width)] if self.extra_width else []
        output = MatrixShape(self.out_width, hidden)
        if not self.kv_rank:
            return [*extra, MatrixShape(hidden, self.q_width + self.kv_width), output]
        if self.q_rank:
            queries = [MatrixShape(hidden, self.q_rank), MatrixShape(self.q_rank, self.q_width)]
        else:
            queries = [MatrixShape(hidden, self.q_width)]
        # The rotary part of the key bypasses the latent, and all heads share it.
        kv_down = MatrixShape(hidden, self.kv_rank + self.rope_dim)
        kv_up = MatrixShape(self.kv_rank, self.kv_width - self.kv_heads * self.rope_dim)
        return [*extra, *queries, kv_down, kv_up, output]

    def mlp_matrices(self, width: int) -> list[MatrixShape]:
        """Returns the up and down projections of an MLP. A gate doubles the up projection."""
        if not width:
            return []
        up_width = 2 * width if self.gated else width
        return [MatrixShape(self.hidden, up_width), MatrixShape(width, self.hidden)]

    def _parameters_in(self, matrices: list[MatrixShape]) -> int:
        bias_rows = 1 if self.bias else 0
        return sum((matrix.inputs + bias_rows) * matrix.outputs for matrix in matrices)

    @property
    def _norm_parameters(self) -> int:
        return 2 * self.hidden if self.bias else self.hidden

    @property
    def _attention_parameters(self) -> int:
        """The parameters of a layer's attention, with all the layer's norms."""
        norms = 2 * self._norm_parameters + self.q_rank + self.kv_rank
        return self._parameters_in(self.attention_matrices) + norms

    @property
    def dense_layer_parameters(self) -> int:
        return self._attention_parameters + self._parameters_in(self.mlp_matrices(self.ffn))

    @property
    def moe_layer_parameters(self) -> int:
        """The parameters of an MoE layer, without its routed experts."""
        shared_experts = self._parameters_in(self.mlp_matrices(self.shared_ffn))
        router = self.hidden * self.experts
        return self._attention_parameters + shared_experts + router

    @property
    def expert_parameters(self) -> int:
        """The parameters of one routed expert."""
        return self._parameters_in(self.mlp_matrices(self.expert_ffn))

    @property
    def embedding_parameters(self) -> int:
        positions = self.seq_len if self.learned_positions else 0
        return (self.vocab + positions) * self.hidden

    @property
    def mtp_parameters(self) -> int:
        """The parameters of multi-token prediction, without its routed experts."""
        is_moe = self.last_layer_has_experts
        layer = self.moe_layer_parameters if is_moe else self.dense_layer_parameters
        return self.mtp_layers * (layer + 2 * self.hidden**2)

    def _parameters_with(self, experts: int) -> int:
        """Counts the model's parameters, with this many routed experts in each MoE layer."""
        routed = experts * self.expert_parameters
        dense = (self.layers - self.moe_layers) * self.dense_layer_parameters
        moe = self.moe_layers * (self.moe_layer_parameters + routed)
        head = self._norm_parameters + (0 if self.tied_embeddings else self.hidden * self.vocab)
        mtp = self.mtp_parameters + (self.mtp_layers * routed if self.last_layer_has_experts else 0)
        return self.embedding_parameters + dense + moe + head + mtp

    @property
    def parameters(self) -> int:
        """The total number of parameters."""
        return self._parameters_with(self.experts)

    @property
    def active_parameters(self) -> int:
        """The number of parameters without the routed experts that a token skips."""
        return self._parameters_with(self.top_k)

    def attended_pairs(self, length: Any) -> Any:
        """Counts the query-key pairs in a causal sequence of this length, averaged over layers."""
        full_pairs = length**2 / 2
        if self.window:
            local_pairs = full_pairs - np.maximum(length - self.window, 0) ** 2 / 2
        elif self.attention_chunk:
            last_chunk = length % self.attention_chunk
            local_pairs = ((length - last_chunk) * self.attention_chunk + last_chunk**2) / 2
        else:
            local_pairs = full_pairs
        return local_pairs + (full_pairs - local_pairs) * self.full_layers / self.layers

    @property
    def mean_keys(self) -> float:
        """How many tokens a token attends to, averaged over the sequence and the layers."""
        return float(self.attended_pairs(float(self.seq_len))) / self.seq_len

    @property
    def score_flops(self) -> float:
        """A token's forward FLOPs in one layer's attention scores, including masked scores."""
        return 4.0 * self.mean_keys * (self.q_width + self.out_width)

    @property
    def attention_flops(self) -> float:
        """A token's forward FLOPs in the attention scores of all layers."""
        return (self.layers + self.mtp_layers) * self.score_flops

    @property
    def matrix_flops(self) -> float:
        """A token's forward FLOPs in the weight matrices of all layers."""
        dense = _flops_per_token_in(self.attention_matrices + self.mlp_matrices(self.ffn))
        shared_experts = self.mlp_matrices(self.shared_ffn)
        routed_experts = self.top_k * self.mlp_matrices(self.expert_ffn)
        router = MatrixShape(self.hidden, self.experts)
        moe = _flops_per_token_in(
            [*self.attention_matrices, *shared_experts, *routed_experts, router]
        )
        mtp = self.mtp_layers * (moe if self.last_layer_has_experts else dense)
        return (self.layers - self.moe_layers) * dense + self.moe_layers * moe + mtp

    @property
    def projection_flops(self) -> float:
        """The part of `matrix_flops` that is in attention's projections."""
        return (self.layers + self.mtp_layers) * _flops_per_token_in(self.attention_matrices)

    @property
    def flops_per_token(self) -> float:
        """The FLOPs to train on one token, forward and backward, without recomputation."""
        heads = 2.0 * self.hidden * (self.vocab + self.mtp_layers * (self.vocab + 2 * self.hidden))
        return 3 * (self.matrix_flops + self.attention_flops + heads)

    def _title(self) -> str:
        return f"{self.name}: {self.parameters / 1e9:,.4g}B parameters"

    def _facts(self) -> dict[str, str]:
        keys = "latent keys and values" if self.kv_rank else f"{self.kv_heads} for keys and values"
        facts = {
            "layers": f"{self.layers} of width {self.hidden:,}",
            "attention": f"{self.heads} heads, {keys}",
            "MLP": f"{self.ffn:,} wide, gated" if self.gated else f"{self.ffn:,} wide",
            "sequence": f"{self.seq_len:,} tokens from a vocabulary of {self.vocab:,}",
        }
        if self.experts:
            facts["experts"] = f"{self.top_k} of {self.experts} in {self.moe_layers} layers"
            if self.expert_groups:
                facts["experts"] += f", from {self.groups_per_token} of {self.expert_groups} groups"
            facts["active"] = f"{self.active_parameters / 1e9:,.4g}B parameters a token"
        return facts


def _flops_per_token_in(matrices: list[MatrixShape]) -> float:
    return 2.0 * sum(matrix.inputs * matrix.outputs for matrix in matrices)


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    """Returns each known model's `shape`, `source` and any `published_parameters`, by name."""
    return data_toml("models.toml")


def model(name: str, **changes: Any) -> Model:
    """Returns a well-known model from railsim's catalogue, with any of its fields changed.

    The catalogue has these dense models:

    - GPT: "gpt3-5b", "gpt3-20b", "gpt-22b", "gpt-146b", "gpt-175b", "gpt-530b", "gpt-1t"
    - Llama 2: "llama2-7b", "llama2-13b", "llama2-70b"
    - Llama 3: "llama3-3b", "llama3-8b", "llama3-70b", "llama3-405b"
    - MPT: "mpt-125m", "mpt-760m", "mpt-1b", "mpt-7b", "mpt-13b", "mpt-70b"
    - Nemotron: "nemotron3-8b", "nemotron4-15b"
    - Qwen: "qwen2.5-7b", "qwen3-8b"

    It has these models with experts:

    - Llama 4: "llama4-scout", "llama4-maverick"
    - Mixtral: "mixtral-8x7b", "mixtral-8x22b"
    - Qwen: "qwen3-30b-a3b", "qwen3-235b-a22b", "qwen3.5-397b-a17b"
    - Others: "deepseek-v3", "glm-5", "gpt-oss-120b", "grok1", "kimi-k2"
    - The MoE model of the Rail-only paper: "moe-52b"

    A function that takes a model also takes one of these names.

    Args:
        name: One of the names above. Letter case, dashes and underscores are ignored.
        **changes: New values for any fields of `Model`, such as `seq_len=32_768` or `layers=4`.

    Returns:
        The model's shape.

    Example:
        >>> deepseek = rs.model("deepseek-v3")
        >>> deepseek.experts, deepseek.top_k
        (256, 8)
        >>> rs.model("llama3-70b", seq_len=32_768).seq_len
        32768
    """
    known = catalogue()
    name = one_of("model", name, known)
    fields = [field.name for field in dataclasses.fields(Model)]
    changes = {one_of("field", field, fields): value for field, value in changes.items()}
    return Model(**{"name": name} | known[name]["shape"] | changes)


def as_model(value: object) -> Model:
    """Checks a `model` argument, and looks it up in the catalogue if it is a name."""
    if isinstance(value, str):
        return model(value)
    if not isinstance(value, Model):
        raise InputError(
            f"{shown('model', value)} is neither a Model nor a model's name. "
            "Make a Model with rs.model or rs.read_model."
        )
    return value
