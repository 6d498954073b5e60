"""Every family's logits against transformers, and what a checkpoint may not contain."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from checkpoints import SIZES, edit_json, randomised, save_model
from fakes import next_logits
from safetensors.torch import load_file, save_file

import pardec

TOKENS = np.random.default_rng(0).integers(3, 60, 48).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
GEMMA = {"head_dim": 16, "sliding_window": 8, "query_pre_attn_scalar": 20, "sliding_window_pattern": 2}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


def assert_matches_transformers(folder, kernels="auto"):
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = reference(torch.tensor([TOKENS])).logits[0].numpy()
    assert expected.std() > 0.5
    np.testing.assert_allclose(next_logits(pardec.load(folder, kernels=kernels), TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 20}),
        ("llama", {"dtype": "bfloat16", "shard": "30KB"}),
        ("llama", {"dtype": "float16", "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 8}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 8}),
        ("qwen2", QWEN_WINDOW),
        ("qwen3", {"head_dim": 16, **QWEN_WINDOW}),
        ("gemma3_text", GEMMA),
        ("gpt2", {}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 40, "tie_word_embeddings": False, "dtype": "bfloat16"}),
    ],
)
def test_logits(tmp_path, kernels, model_type, fields):
    assert_matches_transformers(save_model(tmp_path, model_type, **fields), kernels)


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 3.0},
        {"rope_type": "llama3", **LLAMA3},
        {"rope_type": "yarn", **YARN},
        {"rope_type": "yarn", **YARN, "beta_fast": 2, "beta_slow": 0.1, "truncate": False, "attention_factor": 0.9},
        {"rope_type": "yarn", **YARN, "mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_rope_scaling(tmp_path, spelling, scaling):
    save_model(tmp_path, "llama")
    old, new = {"rope_theta": 500.0, "rope_scaling": scaling}, {"rope_parameters": {"rope_theta": 500.0, **scaling}}
    edit_json(tmp_path / "config.json", drop=["rope_parameters"], **(old if spelling == "rope_scaling" else new))
    assert_matches_transformers(tmp_path)


def test_gemma_in_the_old_spelling_scales_only_its_global_layers(tmp_path):
    save_model(tmp_path, "gemma3_text", **GEMMA)
    old = {"rope_theta": 900.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(tmp_path / "config.json", drop=["rope_parameters", "layer_types"], sliding_window_pattern=2, **old)
    assert_matches_transformers(tmp_path)


def test_the_text_model_of_a_multimodal_gemma(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=SIZES | GEMMA, vision_config=vision)
    randomised(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path)


def test_a_stored_head_outranks_the_tied_flag(tmp_path):
    edit_json(save_model(tmp_path, "llama") / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(tmp_path)


@pytest.fixture
def folder(chat_folder, tmp_path):
    return shutil.copytree(chat_folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "'factor' is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "linear_attention", "full_attention"]}, "linear_attention"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "relu2"}, "hidden_act='relu2'"),
        ({"model_type": "mixtral"}, "model_type='mixtral'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"intermediate_size": 80}, r"down_proj.weight has shape \(48, 72\)"),
        ({"num_hidden_layers": 4}, "lacks the tensor layers.3"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, fields, named):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(pardec.UsageError, match=named):
        pardec.load(folder)


def test_other_fields_are_ignored(folder):
    edit_json(folder / "config.json", attention_dropout=0.5, made_by={"who": "us"}, pretraining_tp=2)
    assert_matches_transformers(folder)


def test_every_end_token_of_the_generation_config_counts(folder):
    first, second, *_ = pardec.load(folder).generate("Hi", max_new_tokens=4).token_ids
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, second]}))
    result = pardec.load(folder).generate("Hi", max_new_tokens=4)
    assert (result.token_ids, result.finish_reason) == ([first, second], "stop")


def test_a_checkpoints_own_penalty_is_announced_and_not_applied(folder, caplog):
    plain = pardec.load(folder).generate("Hi", "autoregressive", max_new_tokens=40).token_ids
    edit_json(folder / "generation_config.json", repetition_penalty=5.0)
    with caplog.at_level("INFO", "pardec"):
        assert pardec.load(folder).generate("Hi", "autoregressive", max_new_tokens=40).token_ids == plain
    assert "repetition_penalty=5.0" in caplog.text


def _as_integers(path):
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-100]), "unreadable or incomplete"),
        ("model.safetensors", lambda path: path.rename(path.with_name("pytorch_model.bin")), "does not unpickle"),
        ("model.safetensors", _as_integers, "is I8"),
        ("config.json", lambda path: path.unlink(), "has no config.json"),
        ("config.json", lambda path: path.write_text("{"), "Cannot read"),
        ("tokenizer.json", lambda path: path.write_text("{}"), "Cannot load the tokenizer"),
    ],
)
def test_damaged_folders(folder, name, damage, message):
    damage(folder / name)
    with pytest.raises(pardec.UsageError, match=message):
        pardec.load(folder)
