"""A wrong head only lowers acceptance, so each layout's drafts are compared with an independent forward pass."""

import itertools
import json

import published_heads as oracle
import pytest
import torch
import transformers
from checkpoints import SIZES, randomised, save_model
from safetensors.torch import load_file, save_file
from test_recent_families import FAMILIES

import pardec

PROMPT = list(range(5, 68, 4))
CHAIN = f"beam=1,depth={oracle.DEPTH},min_score=0"
TAPS = "eagle_aux_hidden_state_layer_ids"
full = pytest.mark.full


@pytest.fixture(scope="module")
def target(chat_folder):
    return oracle.target_of(chat_folder)


@pytest.fixture
def one_layer(chat_folder):
    return json.loads((chat_folder / "config.json").read_text()) | {"num_hidden_layers": 1}


def drafts_of(model, strategy):
    """Returns the text and the draft tokens of the first passes."""
    result = pardec.trace(model, PROMPT, strategy, max_new_tokens=12, min_new_tokens=12).result
    return [([*PROMPT, *result.token_ids][: call.positions[0] + 1], call) for call in result.calls[:3]]


def assert_drafts(model, strategy, expected):
    for text, call in drafts_of(model, strategy):
        assert call.tokens[call.mask.diagonal()][1:].tolist() == expected(text)


def test_eagle3_in_its_authors_layout(chat_folder, target, one_layer, tmp_path):
    oracle.save(tmp_path, one_layer | {"draft_vocab_size": 100}, oracle.eagle3_tensors())
    model = pardec.load(chat_folder, draft=tmp_path)
    assert_drafts(model, f"eagle:{CHAIN}", lambda text: oracle.eagle3_logits(target, tmp_path, text, (2, 1, 0))[1])


@pytest.mark.parametrize(
    ("switches", "norms"),
    [
        (
            {"fc_norm": True, "norm_output": True, "norm_before_residual": True},
            {f"fc_norm.{n}": (48,) for n in range(3)},
        ),
        pytest.param({"norm_before_fc": True}, {"input_norm": (144,)}, marks=full),
    ],
)
def test_eagle3_of_speculators(chat_folder, target, one_layer, tmp_path, switches, norms):
    fields = {"speculators_model_type": "eagle3", "transformer_layer_config": one_layer, "draft_vocab_size": 100}
    oracle.save(tmp_path, fields | switches | {TAPS: [1, 1, 2]}, oracle.eagle3_tensors("layers.0", **norms))
    model = pardec.load(chat_folder, draft=tmp_path)
    assert_drafts(model, f"eagle:{CHAIN}", lambda text: oracle.eagle3_logits(target, tmp_path, text, (1, 1, 2))[1])


@pytest.mark.parametrize(
    "fields",
    [
        {"eagle_config": {TAPS: [0, 1, 0]}},
        {"aux_hidden_states_layer_ids": [0, 1, 0]},
        {"tapped_layer_inputs": [1, 2, 1]},
    ],
)
def test_specforge_and_angelslim_count_outputs(chat_folder, one_layer, tmp_path, fields):
    oracle.save(tmp_path, one_layer | fields | {"draft_vocab_size": 100}, oracle.eagle3_tensors())
    assert pardec.load(chat_folder, draft=tmp_path, lazy=True).heads["eagle"].sizes["taps"] == (1, 2, 1)


def test_eagle1(chat_folder, target, one_layer, tmp_path):
    tensors, expected = oracle.eagle1(target)
    assert_drafts(pardec.load(chat_folder, draft=oracle.save(tmp_path, one_layer, tensors)), f"eagle:{CHAIN}", expected)


def best_prefixes(probabilities, count):
    """The likeliest paths through slots that are independent, by trying all of each slot's best four."""
    choices = probabilities.topk(4).indices.tolist()
    paths = [path for depth in range(1, len(choices) + 1) for path in itertools.product(*choices[:depth])]
    return set(sorted(paths, key=lambda path: -probabilities[range(len(path)), path].prod())[:count])


def paths_of(call):
    return {tuple(call.tokens[sees][1:].tolist()) for sees in call.mask[1:]}


def test_medusa(chat_folder, target, tmp_path):
    shapes = {"0.linear.weight": (48, 48), "0.linear.bias": (48,), "1.weight": (259, 48)}
    w = oracle.random_tensors({f"{head}.{name}": shape for head in range(3) for name, shape in shapes.items()})
    oracle.save(tmp_path, {"medusa_num_heads": 2, "medusa_num_layers": 1}, w, "medusa_lm_head.safetensors")
    for text, call in drafts_of(pardec.load(chat_folder, draft=tmp_path), "medusa:nodes=5,min_score=0"):
        x = oracle.hidden_states(target, text[:-1])[-1][0, -1]
        silu = torch.nn.functional.silu
        logits = [
            w[f"{n}.1.weight"] @ (x + silu(w[f"{n}.0.linear.weight"] @ x + w[f"{n}.0.linear.bias"])) for n in range(3)
        ]
        assert paths_of(call) == best_prefixes(torch.stack(logits).softmax(-1), 4)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", pytest.param("qwen3_5_text", marks=full)])
def test_the_mtp_layer_of_qwen_is_found(tmp_path, family):
    save_model(tmp_path, family, **FAMILIES[family])
    assert not pardec.load(tmp_path, lazy=True).heads
    tensors, expected = oracle.mtp(oracle.target_of(tmp_path))
    save_file(load_file(tmp_path / "model.safetensors") | tensors, tmp_path / "model.safetensors")
    model = pardec.load(tmp_path)
    assert_drafts(model, f"mtp:{CHAIN}", expected)
    assert [each.name for each in model.engine.machine(model.engine, 1, 64).head_drafters] == ["mtp"]


@pytest.mark.parametrize("ordered", [True, pytest.param(False, marks=full)])
def test_the_assistant_of_gemma_is_found(tmp_path, ordered):
    folder = save_model(tmp_path / "gemma", "gemma4_text", **FAMILIES["gemma4_text"])
    text = (
        SIZES | FAMILIES["gemma4_text"] | {"hidden_size": 32, "use_double_wide_mlp": False, "model_type": "gemma4_text"}
    )
    text |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 2}
    clusters = {"use_ordered_embeddings": ordered, "num_centroids": 10, "centroid_intermediate_top_k": 2}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64, **clusters)
    assistant = randomised(transformers.Gemma4AssistantForCausalLM(config))
    if ordered:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(70))
    assistant.save_pretrained(tmp_path / "gemma-assistant")
    target = oracle.target_of(folder)
    assert_drafts(
        pardec.load(folder), f"assistant:{CHAIN}", lambda text: oracle.assistant_chain(target, assistant, text)
    )


DFLASH = oracle.DFLASH_SIZES | {"model_type": "qwen3", "vocab_size": 259, "rope_theta": 500.0, "block_size": 5}
NESTED = {"mask_token_id": 7, "target_layer_ids": [0, 1]}


def test_dflash_verifies_the_likeliest_prefixes(chat_folder, target, tmp_path):
    fields = DFLASH | {
        "dflash_config": NESTED,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 6,
    }
    tensors = oracle.dflash_tensors(fields, (1, 2))
    tensors["norm.weight"] *= 12  # sure enough of itself for a deep tree
    oracle.save(tmp_path, fields, tensors)
    for text, call in drafts_of(pardec.load(chat_folder, draft=tmp_path), "dflash:nodes=10,branches=4,min_score=0"):
        logits, _ = oracle.dflash_logits(target, tmp_path, text, (1, 2))
        assert paths_of(call) == best_prefixes(logits.softmax(-1), 9)
        assert max(map(len, paths_of(call))) > 2


def test_dspark_of_speculators(chat_folder, target, tmp_path):
    fields = {"speculators_model_type": "dspark", "transformer_layer_config": DFLASH, "draft_vocab_size": 100}
    fields |= {"mask_token_id": 7, "aux_hidden_state_layer_ids": [1, 2], "markov_rank": 8}
    shapes = {"markov_head.markov_w1": (259, 8), "markov_head.markov_w2": (100, 8), "lm_head": (100, 48)}
    tensors = oracle.random_tensors({f"{name}.weight": shape for name, shape in shapes.items()})
    tensors["markov_head.markov_w1.weight"] *= 10
    tensors |= {"confidence_head.proj.weight": torch.zeros(1, 56), "confidence_head.proj.bias": torch.zeros(1)}
    oracle.save(tmp_path, fields, oracle.dflash_tensors(DFLASH, (1, 2)) | tensors | {"d2t": torch.arange(100)})

    def expected(text):
        """Each slot has the confidence 1/2, so the fifth falls below the least score."""
        return oracle.dflash_logits(target, tmp_path, text, (1, 2), shifted=True)[1][:4]

    assert_drafts(pardec.load(chat_folder, draft=tmp_path), "dflash:branches=1,min_score=0.05", expected)


def test_dflash2_with_interleaved_rope(chat_folder, target, tmp_path):
    nested = NESTED | {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 6}
    shapes = {"predecessor_codebook": (259, 8), "successor_codebook": (259, 8), "hidden_projection.weight": (8, 48)}
    tensors = {
        name: 3 * x
        for name, x in oracle.random_tensors(
            {f"candidate_selector.{name}": shape for name, shape in shapes.items()}
        ).items()
    }
    filters = itertools.product(
        "01", ("attention", "mlp"), {"base_kernel": (2, 2, 48), "kernel_projection.weight": (12, 48)}.items()
    )
    tensors |= oracle.random_tensors({f"layers.{n}.{part}_conv.{name}": shape for n, part, (name, shape) in filters})
    tensors |= oracle.dflash_tensors(DFLASH, (1, 2))
    usual = oracle.save(tmp_path / "usual", DFLASH | {"dflash_config": nested}, tensors)
    for name in [name for name in tensors if ".q_" in name or ".k_" in name]:
        tensors[name] = tensors[name].unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
    interleaved = oracle.save(
        tmp_path / "interleaved", DFLASH | {"dflash_config": nested, "is_neox_style": False}, tensors
    )
    model = pardec.load(chat_folder, draft=interleaved)
    assert_drafts(
        model, "dflash:branches=1,min_score=0", lambda text: oracle.dflash_logits(target, usual, text, (1, 2))[1]
    )


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("eagle", {"target_hidden_size": 64}, "is for a model of hidden size 64 .* has 48"),
        ("eagle", {TAPS: [0, 1, 2]}, "inputs or their outputs"),
        ("eagle", {"eagle_config": {TAPS: [0, 1, 2]}}, "must list layers from 0 to 1"),
        ("eagle", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state=False"),
        ("eagle", {"draft_vocab_size": 99}, "lacks lm_head.weight of shape"),
        ("eagle", {"norm_output": True}, "norm_output, which trainers use in two senses"),
        ("eagle", {"fc_norm": True}, "lacks fc_norm.0.weight"),
        ("eagle", {"num_hidden_layers": 2}, "num_hidden_layers=2"),
        ("eagle", {"speculators_model_type": "peagle"}, "'peagle', which is not implemented"),
        ("dflash", {"dflash_config": NESTED | {"projector_type": "domino"}}, "projector_type='domino'"),
        ("dflash", {"dflash_config": NESTED | {"attention_sink_bias": True}}, "attention_sink_bias=True"),
        ("dflash", {"dflash_config": NESTED | {"selector_rank": 8}}, "lacks candidate_selector"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 1]}}, "lacks mask_token_id"),
        ("dflash", {"dflash_config": "yes"}, "wrong kind of value"),
        ("dflash", {"rope_theta": None}, "rope_theta must be a positive number, not None"),
        ("dflash", {"rope_theta": "n/a"}, "rope_theta must be a positive number, not 'n/a'"),
        ("dflash", {"output_multiplier": 0.5}, "output_multiplier=0.5"),
        ("dflash", {"num_hidden_layers": 1}, "has the tensor layers.1"),
    ],
)
def test_what_would_draft_wrongly_is_refused_by_name(chat_folder, one_layer, tmp_path, kind, fields, message):
    if kind == "eagle":
        oracle.save(tmp_path, one_layer | {"draft_vocab_size": 100} | fields, oracle.eagle3_tensors())
    else:
        oracle.save(tmp_path, DFLASH | {"dflash_config": NESTED} | fields, oracle.dflash_tensors(DFLASH, (1, 2)))
    with pytest.raises(pardec.UsageError, match=message):
        pardec.load(chat_folder, draft=tmp_path, lazy=True)


@pytest.mark.parametrize(("fields", "pickle"), [({"draft_vocab_size": 9}, "pytorch_model"), ({}, "medusa_lm_head")])
def test_a_pickle_is_refused_with_the_command_that_converts_it(chat_folder, one_layer, tmp_path, fields, pickle):
    (tmp_path / "config.json").write_text(json.dumps(one_layer | fields if fields else {"medusa_num_heads": 2}))
    (tmp_path / f"{pickle}.{'bin' if fields else 'pt'}").touch()
    with pytest.raises(pardec.UsageError, match=rf"does not unpickle(.|\n)*{pickle}.*torch.load"):
        pardec.load(chat_folder, draft=tmp_path)
