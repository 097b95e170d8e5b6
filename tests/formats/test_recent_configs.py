"""Configs of the families whose layers differ among themselves."""

import json
from dataclasses import replace

import pytest
import railsim as rs
from railsim.llm.footprint import ServingMemory

# Billions of parameters as published, in all and active, and a part that is approximated.
PUBLISHED = {
    "MiniMax-M3": (428, 23, "Sparse attention"),
    "MiMo-V2-Flash": (309, 15, "sliding window"),
    "DeepSeek-V4-Flash": (284, 13, "Compressed attention"),
    "Kimi-K3": (2800, 104, "linear attention"),
    "Step-3.7-Flash": (196, 11, "multi-token prediction"),
}


@pytest.fixture
def config(shared):
    def config(name, without=()):
        [path] = (shared / "data" / "user_files" / "configs").glob(f"*{name}*")
        return {key: one for key, one in json.loads(path.read_text()).items() if key not in without}

    return config


@pytest.fixture
def read(tmp_path):
    def read(entries):
        (tmp_path / "config.json").write_text(json.dumps(entries))
        return replace(rs.read_model(tmp_path, seq_len=4096), name="model")

    return read


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_has_its_published_sizes(config, read, name):
    model, (total, active, _) = replace(read(config(name)), mtp_layers=0), PUBLISHED[name]
    assert model.parameters / 1e9 == pytest.approx(total, rel=0.01)
    # Makers differ in whether the embedding and the head count as active, and round to a billion.
    least = model.active_parameters - 2 * model.embedding_parameters
    assert least / 1e9 - 0.6 < active < model.active_parameters / 1e9 + 0.6


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_trains_and_serves_and_says_what_is_approximated(config, read, name):
    model, cluster = read(config(name)), rs.rail_optimized("dgx-b200", gpus=32)
    step = rs.train_step(cluster, model, rs.Plan(dp=16, pp=2, ep=8, global_batch=32))
    assert 0 < step.mfu < 1 and PUBLISHED[name][2] in " ".join(step.notes)
    deployment = rs.Deployment(tp=32, ep=32, attention_dp=True, precision="fp4")
    served = rs.serve(cluster, model, deployment, rs.request_mix(count=2, output_tokens=4))
    assert 1e-3 < served.tpot < 0.2 and PUBLISHED[name][2] in " ".join(served.notes)


def test_compressed_attention_caches_only_its_compressed_keys(config, read):
    model = read(config("DeepSeek-V4"))
    held = ServingMemory(model, rs.Deployment(kv_precision="fp8")).cache(1)
    # 21 layers keep a key and an indexer's key for every 4 tokens, and 20 a key for every 128.
    assert held == pytest.approx(21 * (512 + 128) / 4 + 20 * 512 / 128, rel=0.02)


def test_deepseek_v4_reads_alike_from_sglang_and_from_transformers(config, read):
    published = config("DeepSeek-V4")
    kinds = {0: "sliding", 4: "compressed_sparse", 128: "heavily_compressed"}
    saved = config("DeepSeek-V4", without=["compress_ratios"])
    saved["layer_types"] = [f"{kinds[ratio]}_attention" for ratio in published["compress_ratios"]]
    assert read(saved) == read(published | {"model_type": "deepseek_ref"}) == read(published)


def test_minimax_m3_is_not_taken_for_the_m2_that_its_text_config_names(config, read):
    text = config("MiniMax-M3")
    model = read(
        {"model_type": "minimax_m3_vl", "text_config": text | {"model_type": "minimax_m2"}}
    )
    assert replace(model, notes=()) == replace(read(text), notes=())
    assert (model.dense_layers, model.ffn, model.window, model.full_layers) == (3, 12288, 2048, 3)


def test_step_reads_under_its_makers_own_keys(config, read):
    renamed = ["num_experts", "num_experts_per_tok", "num_key_value_heads", "first_k_dense_replace"]
    own = config("Step", without=renamed) | {"moe_num_experts": 288, "moe_top_k": 8}
    own |= {"num_attention_groups": 8, "moe_layers_enum": ",".join(map(str, range(3, 45)))}
    own["layer_types"] += ["full_attention"] * 3
    assert read(own) == read(config("Step"))
    wider = read(own | {"attention_other_setting": {"num_attention_heads": 96}})
    # 33 layers have 32 more heads, each with a query and an output.
    assert wider.parameters - read(own).parameters == pytest.approx(33 * 32 * 256 * 4096, rel=1e-3)


def test_blocks_that_a_search_made_unlike_keep_their_weights_and_their_keys(read):
    whole = {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 3.0}}
    thin = {"attention": {"no_op": True}, "ffn": {"ffn_mult": 0.7}}
    single = {"attention": {"replace_with_linear": True}, "ffn": {"no_op": True}}
    entries = {"model_type": "nemotron-nas", "hidden_size": 1024, "num_attention_heads": 16}
    model = read(entries | {"vocab_size": 1, "block_configs": [whole, thin, single, whole]})
    widths = 2 * (2 * 1024 + 2 * 256) + 1024 + 3 * (2 * 2048 + 512)
    assert model.parameters == pytest.approx(1024 * widths, rel=1e-3)
    assert model.layers * model.kv_heads == 8


def test_layers_that_share_an_indexer_have_none_of_their_own(shared, read):
    entries = json.loads((shared / "data" / "configs" / "zai-org--GLM-5_config.json").read_text())
    halved = read(entries | {"indexer_types": ["full", "shared"] * 39})
    assert 2 * halved.indexer_dim == read(entries).indexer_dim


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("MiMo", {"hybrid_layer_pattern": [0, 1]}, "lists 2 of 48 layers"),
        ("MiMo", {"hybrid_layer_pattern": None}, "layer_types is missing"),
        ("Step", {"layer_types": ["linear_attention"] * 45}, "'linear_attention' is not one of"),
        (
            "Step",
            {"attention_other_setting": 96},
            "attention_other_setting=96 is not a JSON object",
        ),
        ("Step", {"num_hidden_layers": 2**31}, "too large"),
        ("DeepSeek-V4", {"compress_ratios": [2] * 43}, "compress_ratios=2 is not one of"),
    ],
)
def test_layers_that_are_not_described_are_refused(config, read, name, change, message):
    with pytest.raises(rs.InputError, match=message):
        read(config(name) | change)


@pytest.mark.parametrize(
    ("entries", "kind"),
    [
        ({"model_type": "marian", "is_encoder_decoder": True}, "an encoder-decoder"),
        ({"model_type": "roberta"}, "an encoder,"),
        ({"_diffusers_version": "0.30.0"}, "a diffusion model"),
        ({"model_type": "mamba2"}, "a recurrent model"),
        ({"model_type": "siglip"}, "images"),
        ({"quantization": {"quant_algo": "FP8"}}, "goes with a model"),
        ({"model_type": "novel", "eos_token_id": 2}, "railsim reads .*deepseek_v4"),
    ],
)
def test_what_is_no_decoder_is_refused_by_its_kind(read, entries, kind):
    with pytest.raises(rs.InputError, match=kind):
        read(entries)
