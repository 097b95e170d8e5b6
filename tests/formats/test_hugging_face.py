import json
from dataclasses import replace

import polars as pl
import pytest
import railsim as rs


def shape(kind, layers, hidden, heads, ffn, vocab, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "max_position_embeddings": 4096,
    } | more


GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_inner": None}
GPT2 |= {"n_positions": 1024, "vocab_size": 50257}
LLAMA = shape("llama", 32, 4096, 32, 14336, 128256, num_key_value_heads=8)
LLAMA |= {"max_position_embeddings": 131072}
LLAMA |= {"rope_scaling": {"original_max_position_embeddings": 8192}}
MIXTRAL = shape("mixtral", 32, 4096, 32, 14336, 32000, num_key_value_heads=8)
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
V3 = shape("deepseek_v3", 61, 7168, 128, 18432, 129280, q_lora_rank=1536, **LATENT)
V3 |= {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8}
V3 |= {"moe_intermediate_size": 2048, "first_k_dense_replace": 3}
V3 |= {"num_nextn_predict_layers": 1, "n_group": 8, "topk_group": 4}
V2_LITE = shape("deepseek_v2", 27, 2048, 16, 10944, 102400, q_lora_rank=None, **LATENT)
V2_LITE |= {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
V2_LITE |= {"moe_intermediate_size": 1408, "first_k_dense_replace": 1}
QWEN3_MOE = shape("qwen3_moe", 94, 4096, 64, 12288, 151936, num_key_value_heads=4, head_dim=128)
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
QWEN2_MOE = shape("qwen2_moe", 24, 2048, 16, 5632, 151936, num_experts=60, num_experts_per_tok=4)
QWEN2_MOE |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
QWEN2 = shape("qwen2", 24, 896, 14, 4864, 151936, num_key_value_heads=2, tie_word_embeddings=True)


@pytest.fixture
def read(tmp_path):
    def read(config, encoding="utf-8", **options):
        text = config if isinstance(config, str) else json.dumps(config, indent=2)
        (tmp_path / "config.json").write_text(text, encoding=encoding)
        return rs.read_model(tmp_path / "config.json", **options)

    return read


@pytest.mark.parametrize(
    ("config", "published"),
    [
        (GPT2, 124.4e6),
        (shape("gpt_neox", 44, 6144, 64, 24576, 50432), 20.55e9),
        (shape("mistral", 32, 4096, 32, 14336, 32000, num_key_value_heads=8), 7.24e9),
        (shape("gemma", 28, 3072, 16, 24576, 256000, head_dim=256), 8.54e9),
        (shape("gemma", 28, 3072, 16, 24576, 256000), 8.54e9),
        (QWEN2, 494e6),
        (QWEN2_MOE, 14.3e9),
        (QWEN3_MOE, 235e9),
        (V2_LITE, 15.7e9),
    ],
)
def test_a_config_gives_the_published_parameter_count(read, config, published):
    assert read(config).parameters == pytest.approx(published, rel=0.003)


@pytest.mark.parametrize(
    ("config", "name"), [(LLAMA, "llama3-8b"), (MIXTRAL, "mixtral-8x7b"), (V3, "deepseek-v3")]
)
def test_a_config_gives_the_catalogues_model(read, config, name):
    assert replace(read(config), name=name, notes=()) == rs.model(name)


# In billions. The first three are published; the rest are in the name, or recalled from the card.
PUBLISHED = {"gpt-oss-120b": 116.8, "DeepSeek-V3.2": 671, "MiniMax-M2.5": 229, "GLM-5": 744}
PUBLISHED |= {"Qwen3-Coder": 480, "Qwen3-VL": 235, "Qwen3.5": 35, "qwen3-next": 80}
PUBLISHED |= {"Llama-4-Scout": 109, "Kimi-K2.5": 1040, "Nemotron": 31.6, "gemma-4": 25.2}
PUBLISHED |= {"MiMo-7B": 7.8}
APPROXIMATED = {"Qwen3.5": "linear attention", "qwen3-next": "linear attention"}
APPROXIMATED |= {"Nemotron": "state-space", "Qwen3-VL": "no vision tower", "GLM-5": "Sparse"}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_its_size_and_its_step_says_what_is_approximated(shared, name):
    [path] = (shared / "data" / "configs").glob(f"*{name}*.json")
    model = rs.read_model(path, seq_len=4096)
    assert model.parameters / 1e9 == pytest.approx(PUBLISHED[name], rel=0.02)
    plan = rs.Plan(dp=16, pp=2, ep=8 if model.experts else 1, global_batch=32)
    step = rs.train_step(rs.rail_only("dgx-h100", gpus=32), model, plan)
    assert 0 < step.mfu < 1 and APPROXIMATED.get(name, "") in " ".join(step.notes)


def test_gemma_3_takes_the_defaults_that_its_config_leaves_out(read):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    text |= {"num_hidden_layers": 34, "sliding_window": 1024}
    model = read({"model_type": "gemma3", "text_config": text})
    assert model.parameters == pytest.approx(3.88e9, rel=0.003)
    assert (model.window, model.full_every) == (1024, 6)


def test_a_nested_config_gives_its_language_model_and_a_note(read):
    model = read({"model_type": "llava", "text_config": LLAMA, "vision_config": {"depth": 27}})
    assert replace(model, notes=()) == read(LLAMA) and "no vision tower" in model.notes[0]


def test_limits_on_routing_are_kept_and_send_fewer_tokens_across_domains(read):
    limited = replace(read(V3 | {"n_group": 8, "topk_group": 4}), layers=4)
    assert (limited.expert_groups, limited.groups_per_token) == (8, 4)
    cluster, plan = rs.rail_only("dgx-h100", gpus=64), rs.Plan(dp=64, ep=64, global_batch=64)

    def across(model, **options):
        sent = rs.train_step(cluster, model, replace(plan, dispatch="deepep"), **options).traffic
        is_across = pl.col("src") // 8 != pl.col("dst") // 8
        return sent.filter(is_across, kind="ep")["bytes"].sum()

    free = replace(limited, expert_groups=0, groups_per_token=0)
    assert across(limited) == pytest.approx(across(free, domains_per_token=4))
    assert across(limited) < 0.8 * across(free)


def test_sliding_windows_are_read_with_the_layers_that_attend_to_all(read):
    kinds = ["sliding_attention", "full_attention"] * 16
    model = read(MIXTRAL | {"model_type": "gpt_oss", "sliding_window": 128, "layer_types": kinds})
    assert (model.window, model.full_every) == (128, 2)
    assert read(QWEN2 | {"sliding_window": 128, "use_sliding_window": False}).window == 0


def test_the_sequence_length_can_be_chosen(read):
    assert read(LLAMA, seq_len=32_768).seq_len == 32_768


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_alike(read, encoding):
    assert read(json.dumps(GPT2, indent=1).replace("\n", "\r\n"), encoding) == read(GPT2)


def test_a_folder_stands_for_its_config(read, tmp_path):
    assert read(GPT2) == rs.read_model(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba.*MambaForCausalLM"),
        ({"model_type": "llava", "text_config": {"model_type": "rwkv"}}, "'rwkv' is unknown"),
        (LLAMA | {"model_type": "bert"}, "'bert' is unknown"),
        (LLAMA | {"model_type": None}, "model_type is missing"),
        (LLAMA | {"num_local_experts": 8}, "a llama has no experts"),
        (GPT2 | {"n_positions": None}, "as seq_len"),
        (LLAMA | {"hidden_size": None}, "hidden_size is missing"),
        (LLAMA | {"num_hidden_layers": "many"}, "num_hidden_layers='many'"),
        (QWEN3_MOE | {"mlp_only_layers": [5]}, "mlp_only_layers"),
        ("[1, 2]", "not a JSON object"),
        ('{"model_type": ', "not JSON"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_not_known_is_refused_by_name(read, config, message):
    with pytest.raises(rs.InputError, match=message):
        read(config)
