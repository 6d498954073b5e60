"""Heads learn, are saved and reloaded, and are then accepted: equal output alone would not catch a useless head."""

import dataclasses
import functools
import json
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import published_heads as oracle
import pytest
from checkpoints import edit_json, save_model
from commands import records, run
from fakes import constant_model
from safetensors.numpy import load_file, save_file
from training_runs import NEW_TOKENS, PROMPTS, config_of

import pardec
from pardec.drafting.tree import Tree
from pardec.models.checkpoint import Checkpoint
from pardec.models.heads.files import base_of, read_head
from pardec.models.heads.published.export import exported
from pardec.runtime.programs import resources_for
from pardec.training import train

BLOCKS = {"layers": 1, "anchors": 12, "rank": 8, "teacher_temperature": 0.02}
# The options, and the strategy with the tokens that a pass then gives at best.
HEADS = {
    "blockwise": ({"hidden_width": 128}, "blockwise", 4),
    "medusa": ({}, "medusa", 4),
    "hydra": ({"hidden_width": 64, "teacher_temperature": 0.02}, "hydra", 4),
    "eagle": ({"rollout": 3, "teacher_temperature": 0.02}, "eagle:depth=3", 4),
    "mtp": ({"teacher_temperature": 0.02}, "mtp:depth=3", 4),
    "dflash": (BLOCKS | {"block": 4}, "dflash", 4),
    "dspark": (BLOCKS | {"block": 3, "method": "dspark"}, "dflash:branches=1", 4),
    "dflash2": (BLOCKS | {"block": 4, "method": "dflash2"}, "dflash", 4),
}


@pytest.fixture(scope="module")
def trained(chat_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")

    @functools.cache
    def workdir(name):
        options, strategy, _ = HEADS[name]
        keys = {"objective": strategy.partition(":")[0], "options": options}
        keys |= {"steps": 200, "learning_rate": 0.02, "optimizer": "adamw"}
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
    edit_json(shutil.copytree(trained("hydra"), tmp_path / "newer") / "training.json", format_version=3)
    with pytest.raises(pardec.UsageError, match=r"format version 3. Upgrade"):
        pardec.load(draft=tmp_path / "newer")


def export(workdir, layout, folder):
    base = Checkpoint(base_of(workdir))
    result = exported(read_head(workdir, base), base, layout)
    folder.mkdir()
    (folder / "config.json").write_bytes(result.config_json())
    save_file(result.tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("layout", ["sglang", "speculators"])
@pytest.mark.parametrize("name", ["eagle", "dflash", "dspark", "dflash2"])
def test_an_export_drafts_the_same_in_transformers_and_loads_back(trained, chat_folder, tmp_path, name, layout):
    folder = export(trained(name), layout, tmp_path / "out")
    model = pardec.load(draft=trained(name))
    (kind,) = model.heads
    has_embedding = "embed_tokens.weight" in oracle.floats_of(folder)
    assert has_embedding == ((kind, layout) == ("eagle", "speculators")), "speculators needs it only for EAGLE"
    tokens = model.tokenizer.encode("a text that it has not learnt", raw=True)
    target = oracle.target_of(chat_folder)
    inputs = [x.numpy() for x in oracle.hidden_states(target, tokens[:-1])[2::-1]]
    if kind == "eagle":
        expected = oracle.eagle3_logits(target, folder, tokens, (2, 1, 0))[0][0]
    else:
        expected = oracle.dflash_logits(target, folder, tokens, (2, 1, 0), shifted=name == "dspark")[0][0]
    loaded_back = pardec.load(chat_folder, draft=folder, lazy=True).heads[kind]
    # Some layouts take this target's float32 LM head, of which the trained head holds a 16-bit copy.
    rounding = 0 if "output.weight" in loaded_back.arrays else 2e-2
    for stored, tolerance in [(loaded_back, 2e-3), (model.heads[kind], 2e-3 + rounding)]:
        assert list(stored.sizes["taps"]) == [2, 1, 0]
        found = first_logits(stored.build(model.kernels), model.engine.model, inputs, np.array([tokens]))
        np.testing.assert_allclose(found, expected, atol=tolerance)


@jax.jit
def first_logits(head, model, tapped, tokens):
    head = resources_for(model, {"head": head})["head"]
    positions = np.arange(tokens.shape[1] - 1)[None]
    if "block" not in head.sizes:
        layer = pardec.EagleLayer(head)
        states, _ = layer.advance(
            layer.fuse(tapped), tokens[:, 1:], positions, np.tri(positions.size, dtype=bool)[None]
        )
        return layer.logits(states)[0, -1]
    network = pardec.DFlashNetwork(head)
    states = network.states(tokens[:, -1], jnp.array([positions.size]), network.entries(tapped, positions))[0, 0]
    return network.given(tokens[0, -1], states, head.logits(states))


def test_the_export_command_writes_only_what_a_layout_can_hold(trained, tmp_path):
    arguments = "--draft", trained("eagle"), "--to=sglang", "--out", tmp_path / "out"
    assert run("export", *arguments).returncode == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", "model.safetensors"]
    assert "not an empty folder" in run("export", *arguments).stderr
    with pytest.raises(pardec.UsageError, match="no place for a hydra head"):
        export(trained("hydra"), "speculators", tmp_path / "refused")
    head = read_head(trained("eagle"), Checkpoint(base_of(trained("eagle"))))
    with pytest.raises(pardec.UsageError, match="scaled embeddings"):
        exported(head, Checkpoint(save_model(tmp_path / "gemma", "gemma3_text", head_dim=16)), "sglang")


def test_a_beam_keeps_the_likeliest_paths():
    chances = np.random.default_rng(0).dirichlet(np.ones(3) / 2, size=3).astype(np.float32)  # by the last token

    def expand(tokens, origins, carry):
        return jnp.tile(jnp.arange(3), (len(tokens), 1)), jnp.asarray(chances)[tokens], carry

    tree = jax.jit(lambda: pardec.beam_tree(expand, jnp.int32(0), (), depth=3, beam=9, nodes=10))()
    paths = [path for length in (1, 2, 3) for path in np.ndindex((3,) * length)]
    best = sorted(paths, key=lambda path: -np.prod(chances[(0, *path[:-1]), path]))[:9]
    assert {tuple(path[path >= 0]) for path in np.array(tree.paths())[1:]} == set(best)
    assert (np.array(tree.parents)[1:] < np.arange(1, 10)).all()


@pytest.mark.parametrize(("nodes", "min_score", "levels"), [(20, 0.1, 4), (20, 0.9, 1), (3, 0.01, 3), (20, 0.01, 6)])
def test_a_beam_stops_where_no_row_gains_a_node(nodes, min_score, levels):
    expanded = []

    def search(chance, min_score):
        def expand(tokens, origins, level):
            jax.debug.callback(lambda level: expanded.append(int(level)), level)
            children = jnp.tile(jnp.arange(2), (len(tokens), 1))
            return children, chance * 0.1**children, level + 1

        return pardec.beam_tree(expand, jnp.int32(0), jnp.int32(0), depth=6, beam=2, nodes=nodes, min_score=min_score)

    chances = jnp.array([0.2, 0.5])
    trees = jax.jit(jax.vmap(lambda chance: search(chance, min_score)))(chances)
    jax.effects_barrier()
    assert len(expanded) == levels == min(jax.vmap(pardec.Tree.levels)(trees).max(), 6)
    whole = jax.jit(jax.vmap(lambda chance: search(chance, 0)))(chances)
    found, wanted = (np.array(jax.vmap(pardec.Tree.paths)(each)) for each in (trees, whole))
    assert found[trees.valid].tolist() == wanted[whole.scores >= min_score].tolist()


def test_medusa_searches_the_tree_with_the_most_expected_tokens():
    head = dataclasses.make_dataclass("Head", ["arrays", "sizes"])(
        {"accuracies": jnp.array([[0.6, 0.2, 0.1], [0.4, 0.15, 0.0]])}, {"width": 1, "heads": 2}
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
