"""Heads learn, are saved and reloaded, and are then accepted: equal output alone would not catch a useless head."""

import dataclasses
import functools
import json
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import edit_json
from commands import records, run
from fakes import constant_model
from safetensors.numpy import load_file, save_file
from training_runs import NEW_TOKENS, PROMPTS, config_of

import pardec
from pardec.drafting.tree import Tree
from pardec.models.heads.published import PUBLISHED_NAMES
from pardec.training import train

# The options, and the strategy with the tokens that a pass then gives at best.
HEADS = {
    "blockwise": ({"hidden_width": 128}, "blockwise", 4),
    "medusa": ({}, "medusa", 4),
    "hydra": ({"hidden_width": 64, "teacher_temperature": 0.02}, "hydra", 4),
    "eagle": ({"rollout": 3, "teacher_temperature": 0.02}, "eagle:depth=3", 4),
}


@pytest.fixture(scope="module")
def trained(chat_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")

    @functools.cache
    def workdir(name):
        keys = {"objective": name, "options": HEADS[name][0], "steps": 200, "learning_rate": 0.02, "optimizer": "adamw"}
        train(config_of(chat_folder, folder, **keys), folder / name)
        return folder / name

    return workdir


def decode(model, strategy, **settings):
    return list(model.generate_many(PROMPTS, strategy, batch_size=4, max_new_tokens=NEW_TOKENS, **settings))


def rate(results):
    return sum(result.decode_tokens for result in results) / sum(result.passes for result in results)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_that_has_overfit_is_nearly_always_accepted(trained, name):
    model, (_, strategy, best) = pardec.load(draft=trained(name)), HEADS[name]
    results, plain = decode(model, strategy), decode(model, "autoregressive")
    assert [result.token_ids for result in results] == [result.token_ids for result in plain]
    fewest = sum(-(-result.decode_tokens // best) for result in plain)
    assert sum(result.passes for result in results) <= 1.1 * fewest
    if strategy == name:  # the figure from the recorded features is that of real decoding
        assert json.loads((trained(name) / "training.json").read_text())["held_out"]["tokens_per_pass"] == rate(results)
    assert all(result.draft_passes >= result.passes for result in results)
    sampled, plain = (decode(model, each, temperature=0.02) for each in (strategy, "autoregressive"))
    assert [result.token_ids for result in sampled] == [result.token_ids for result in plain] and rate(sampled) > 1.3


@pytest.mark.full
def test_the_commands_find_the_model_from_the_draft_and_merge_it(trained, tmp_path):
    arguments = "--draft", trained("hydra"), "--prompt", PROMPTS[0], "--max_new_tokens", NEW_TOKENS
    assert run("decode", *arguments, "--strategy=hydra", "--output", tmp_path / "out").returncode == 0
    assert pardec.load(draft=trained("hydra"), lazy=True).strategy().uses("hydra")
    (alone,) = records(tmp_path / "out")
    merged = pardec.load(draft=trained("hydra")).generate(PROMPTS[0], "hydra+lookup", max_new_tokens=NEW_TOKENS)
    assert (alone["strategy"].partition(":")[0], alone["token_ids"]) == ("hydra", merged.token_ids)
    assert min(merged.tokens_per_pass, alone["decode_tokens"] / alone["passes"]) > 3
    assert "no strategy uses it" in run("decode", *arguments, "--strategy=jacobi").stderr


@pytest.mark.full
@pytest.mark.parametrize("name", ["medusa", "eagle"])
def test_heads_decode_on_a_mesh(trained, tmp_path, name):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    files = "--draft", trained(name), "--prompts", tmp_path / "in.txt", "--output", tmp_path / "out"
    run(
        "decode",
        *files,
        f"--strategy={name}",
        "--mesh=data=2,model=2",
        "--batch_size=3",
        "--max_new_tokens",
        NEW_TOKENS,
        JAX_NUM_CPU_DEVICES="4",
    )
    expected = decode(pardec.load(draft=trained(name)), name)
    assert [(row["token_ids"], row["passes"]) for row in records(tmp_path / "out")] == [
        (row.token_ids, row.passes) for row in expected
    ]


def test_heads_and_models_that_do_not_belong_together_are_refused(trained, chat_folder, tmp_path):
    other = shutil.copytree(chat_folder, tmp_path / "other")
    assert pardec.load(other, draft=trained("hydra"), lazy=True).heads.keys() == {"hydra"}, "a copy is the same model"
    edit_json(shutil.copytree(chat_folder, tmp_path / "stretched") / "config.json", rope_parameters={"rope_theta": 5.0})
    with pytest.raises(pardec.UsageError, match="has other weights"):
        pardec.load(tmp_path / "stretched", draft=trained("hydra"))
    weights = load_file(other / "model.safetensors")
    weights["model.layers.2.mlp.down_proj.weight"] *= 1.01
    save_file(weights, other / "model.safetensors")
    with pytest.raises(pardec.UsageError, match=f"trained for {chat_folder}, and {other} has other weights"):
        pardec.load(other, draft=trained("hydra"))
    with pytest.raises(pardec.UsageError, match="medusa needs a trained head, and the draft holds one for hydra"):
        pardec.load(draft=trained("hydra")).generate("a", "medusa+lookup")
    with pytest.raises(pardec.UsageError, match="Give it to --draft"):
        pardec.load(trained("hydra"))
    assert list(pardec.load(chat_folder, draft=other, lazy=True).heads) == ["model"]
    edit_json(shutil.copytree(trained("hydra"), tmp_path / "newer") / "training.json", format_version=2)
    with pytest.raises(pardec.UsageError, match=r"format version 2. Upgrade"):
        pardec.load(draft=tmp_path / "newer")


def test_a_beam_keeps_the_likeliest_paths():
    chances = np.random.default_rng(0).dirichlet(np.ones(3) / 2, size=3).astype(np.float32)  # by the last token

    def expand(tokens, origins, carry):
        return jnp.tile(jnp.arange(3), (len(tokens), 1)), jnp.asarray(chances)[tokens], carry

    tree = jax.jit(lambda: pardec.beam_tree(expand, jnp.int32(0), (), depth=3, beam=9, nodes=10))()
    paths = [path for length in (1, 2, 3) for path in np.ndindex((3,) * length)]
    best = sorted(paths, key=lambda path: -np.prod(chances[(0, *path[:-1]), path]))[:9]
    assert {tuple(path[path >= 0]) for path in np.array(tree.paths())[1:]} == set(best)
    assert (np.array(tree.parents)[1:] < np.arange(1, 10)).all()


def test_medusa_searches_the_tree_with_the_most_expected_tokens():
    head = dataclasses.make_dataclass("Head", ["arrays", "sizes"])(
        {"accuracies": jnp.array([[0.6, 0.2, 0.1], [0.4, 0.15, 0.0]])}, {"width": 1}
    )
    medusa = type("Given", (pardec.Medusa,), {"head": head})(nodes=6)
    shape = medusa.init(types.SimpleNamespace(hidden_size=1)).shape
    assert [tuple(path[path >= 0]) for path in np.array(shape.paths())[1:]] == [(0,), (0, 0), (1,), (2,), (0, 1)]


def always_guessing(cls, guesses):
    @dataclasses.dataclass(frozen=True)
    class Fixed(cls):
        required_resources = pardec.Drafter.required_resources
        init, observe, update = pardec.Drafter.init, pardec.Drafter.observe, pardec.Drafter.update

        def propose(self, state, row):
            return Tree.branches(jnp.array(guesses))

    return Fixed


def test_top_k_acceptance_is_lossy_and_takes_the_longest_then_the_likeliest_path():
    model, blockwise = (
        constant_model([3.0, 2.0, 1.0, 0.0]),
        always_guessing(pardec.Blockwise, [[2, 1, 3], [1, 1, 3], [0, 3, 0]]),
    )
    assert (blockwise().guarantee, blockwise(accept_top=3).guarantee) == ("exact", "lossy")
    assert model.generate([3], blockwise(accept_top=3), max_new_tokens=6).token_ids == [1, 1, 0, 1, 1, 0]
    assert model.generate([3], blockwise(), max_new_tokens=4).token_ids == [0] * 4
    with pytest.raises(pardec.UsageError, match="cannot be merged"):
        pardec.Merged((pardec.Blockwise(accept_top=2), pardec.Lookup()))


@pytest.mark.parametrize(
    ("law", "accepted"), [([0.8, 0.1, 0.08, 0.02], 2), ([0.06, 0.05, 0.02, 0.001, *[0.869 / 25] * 25], 3)]
)
def test_typical_acceptance_has_the_papers_threshold(law, accepted):
    """min(0.09, 0.3 exp(-entropy)) is 0.09 for the first law, and 0.011 for the second."""
    medusa = always_guessing(pardec.Medusa, [[0, 1, 2, 3]])(accept="typical")
    result = constant_model(np.log(law)).generate([0], medusa, max_new_tokens=6, temperature=1.0)
    assert (result.token_ids[:accepted], result.token_passes.count(1)) == (list(range(accepted)), accepted + 1)


@pytest.fixture
def published(chat_folder, tmp_path):
    """A random checkpoint in the layout of EAGLE-3's authors."""
    rng, folder = np.random.default_rng(0), tmp_path / "published"
    shapes = {"fc": (48, 144), "lm_head": (100, 48), "q_proj": (48, 96), "k_proj": (24, 96), "v_proj": (24, 96)}
    shapes |= {"o_proj": (48, 48), "gate_proj": (72, 48), "up_proj": (72, 48), "down_proj": (48, 72)}
    tensors = {
        f"{name}.weight": rng.normal(size=shapes.get(name.split(".")[-1], 48)).astype(np.float32)
        * (1 if "norm" in name else 0.2)
        for name in PUBLISHED_NAMES.values()
    }
    folder.mkdir()
    save_file(tensors | {"d2t": np.arange(100), "t2d": np.arange(259) % 2 == 0}, folder / "model.safetensors")
    edit_json(
        shutil.copy(chat_folder / "config.json", folder / "config.json"), num_hidden_layers=1, draft_vocab_size=100
    )
    return folder


def chain_by_transformers(base, published, tokens, depth):
    """EAGLE-3 without a cache, from transformers' own modules."""
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    target, w = AutoModelForCausalLM.from_pretrained(base), load_file(published / "model.safetensors")
    layer = AutoModelForCausalLM.from_pretrained(base).model.layers[0]
    for name in (name for name in w if name.startswith(("midlayer.self_attn", "midlayer.mlp"))):
        layer.get_parameter(name.removeprefix("midlayer.")).data = w[name]

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, (48,), w[f"{name}.weight"], 1e-6)

    inputs = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    states, ahead = torch.cat([inputs[2], inputs[1], inputs[0]], -1) @ w["fc.weight"].T, tokens[1:]
    for _ in range(depth):
        embedded = target.model.embed_tokens(torch.tensor([ahead]))
        x = torch.cat([norm("midlayer.input_layernorm", embedded), norm("midlayer.hidden_norm", states)], -1)
        angles = target.model.rotary_emb(x, torch.arange(len(ahead))[None])
        out = states + layer.self_attn(x, position_embeddings=angles, attention_mask=None)[0]
        out = out + layer.mlp(norm("midlayer.post_attention_layernorm", out))
        guess = (norm("norm", out[0, -1]) @ w["lm_head.weight"].T).argmax()
        states, ahead = torch.cat([states, out[:, -1:]], 1), [*ahead, int(guess + w["d2t"][guess])]
    return ahead[-depth:]


def test_a_published_eagle_drafts_what_an_independent_one_does(chat_folder, published):
    model, prompt = pardec.load(chat_folder, draft=published), list(range(5, 150, 7))
    traced = pardec.trace(model, prompt, "eagle:beam=1,depth=4,min_score=0", max_new_tokens=12)
    for call in traced.result.calls[:3]:
        text = [*prompt, *traced.result.token_ids][: call.positions[0] + 1]
        assert call.tokens[1:].tolist() == chain_by_transformers(chat_folder, published, text, 4)


def test_published_checkpoints_that_would_draft_wrongly_are_refused(chat_folder, published):
    def refused(message, **fields):
        before = (published / "config.json").read_text()
        edit_json(published / "config.json", **fields)
        with pytest.raises(pardec.UsageError, match=message):
            pardec.load(chat_folder, draft=published)
        (published / "config.json").write_text(before)

    refused(f"{published} is for a model of width 64 .* but {chat_folder} has 48", target_hidden_size=64)
    refused("inputs or their outputs", eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 2]})
    refused("lacks lm_head.weight of shape", draft_vocab_size=99)
    (published / "model.safetensors").rename(published / "pytorch_model.bin")
    refused(r"does not unpickle(.|\n)*pytorch_model\*.bin.*torch.load")
