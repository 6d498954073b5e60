"""Tuned models: Jacobi trajectories, the consistency losses, LoRA and full tuning, export, and collapse."""

import itertools
import json
import shutil
import types

import jax
import numpy as np
import pytest
import scipy.special
from checkpoints import save_model
from commands import run
from fakes import next_logits, plain_greedy, table_model, tiny_model
from safetensors.numpy import load_file, save_file
from training_runs import NEW_TOKENS, PROMPTS, config_of, metrics_of

import pardec
from pardec.kernels.operands import Rule
from pardec.kernels.xla import Kernels
from pardec.models.checkpoint import Checkpoint
from pardec.models.tiny import tiny_transformer
from pardec.runtime.quality import Quality, count_4grams, summed_loss
from pardec.runtime.settings import Settings
from pardec.text.batching import Request
from pardec.training import train
from pardec.training.features import Example, complete
from pardec.training.objectives.consistency import ConsistencyObjective
from pardec.training.objectives.objective import Networks
from pardec.training.objectives.trajectories import State, augmented, loops, trajectories
from pardec.training.tuning import TunedModel

PROMPT, BLOCK = [3, 1, 4, 1, 5], 8
MIXED_LAYERS = {
    "head_dim": 12,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}


@pytest.fixture(scope="module")
def collected():
    example, recorder = (
        Example(np.array(PROMPT), np.zeros(5, bool)),
        ConsistencyObjective(block=BLOCK).recorder(None, None),
    )
    return complete(tiny_model(), [example], 0, 1, Settings(max_new_tokens=25), recorder)[0]


def test_trajectories_are_jacobi_iterations_that_reach_the_greedy_answer(collected):
    text = collected.tokens.tolist()
    assert text == PROMPT + plain_greedy(tiny_model(), PROMPT, 25)
    for span, states in trajectories(collected, BLOCK):
        assert 0 < len(states) < BLOCK
        for state, following in itertools.pairwise(states):
            fed = text[: state.start] + state.tokens.tolist()
            assert fed[state.start] != text[state.start] and state.end == span.stop - 1
            iterate = next_logits(tiny_model(), fed).argmax(-1)
            assert iterate[following.start - 1 : following.end - 1].tolist() == following.tokens.tolist()


def test_augmentation_corrects_up_to_half_of_the_wrong_tokens_but_the_first():
    example = Example(np.arange(20), np.arange(20) > 3)
    states = [State(4, np.full(9, 99))] * 200
    *changed, last = augmented(states, example, np.random.default_rng(0))
    is_right = np.array([state.tokens == np.arange(4, 13) for state in changed])
    assert (last.tokens == 99).all() and not is_right[:, 0].any()
    assert is_right.sum(1).max() == 4 and is_right.sum(1).mean() == pytest.approx(8 * (1 - (7 / 8) ** 4), abs=0.2)


def test_the_filter_finds_a_token_or_a_line_that_loops(chat_folder, tmp_path, monkeypatch):
    line = list(range(1, 13))
    assert loops([3, *[7] * 10, 4]) and loops([0, *line, *line]) and loops([1, 2] * 5)
    assert not (loops([3, *[7] * 9, 4]) or loops([*line, 0, *line[1:]]) or loops([1, 2] * 4) or loops([]))
    monkeypatch.setattr("pardec.training.objectives.consistency.loops", lambda answer: True)
    keys = {"objective": "consistency", "tuning": "lora", "options": {"filter_repetition": True}}
    with pytest.raises(pardec.UsageError, match="filters out every example"):
        train(config_of(chat_folder, tmp_path, **keys), tmp_path / "run")


@pytest.mark.parametrize("loss", ["global", "local", "forcing"])
def test_each_packed_token_has_the_logits_of_its_own_text_and_the_right_teacher(collected, loss):
    objective, model = (
        ConsistencyObjective(loss=loss, block=BLOCK, **{"noise_window": 3} if loss == "forcing" else {}),
        tiny_model("xla"),
    )
    batch = objective.batch([collected], (30, 25), np.random.default_rng(0))
    forward = jax.jit(lambda net: net.logits(net(*batch[:3], net.empty_cache(1, 0))[0]))
    logits, (tokens, positions, rule, sources, teachers, labels) = (
        forward(model.engine.model)[0],
        jax.tree.map(lambda x: x[0], batch),
    )
    for stream in range(rule.stream.max() + 1):
        slots = np.flatnonzero(rule.stream == stream)
        text = [*collected.tokens[: positions[slots[0]]], *tokens[slots]]
        np.testing.assert_allclose(logits[slots], next_logits(model, text)[positions[slots]], atol=1e-3)
    taught, teaching = sources[teachers >= 0], sources[teachers[teachers >= 0]]
    assert (positions[teaching] == positions[taught]).all() and (rule.stream[taught] > 0).all()
    assert (rule.stream[teaching] > 0).any() == (loss == "local")
    assert sources[labels >= 0].tolist() == list(range(4, 29))
    assert labels[labels >= 0].tolist() == collected.tokens[5:].tolist()
    if loss == "forcing":  # the noise rises over three blocks
        assert rule.stream.max() == 1
        assert np.isin(range(30, 54), taught).reshape(3, BLOCK).sum(1).tolist() == pytest.approx([0, 4, 8], abs=1)


@pytest.mark.parametrize(
    "options",
    [
        {"next_token_weight": 1.0},
        pytest.param({"next_token_weight": 1.0, "loss": "local"}, marks=pytest.mark.full),
        pytest.param({"next_token_weight": 1.0, "loss": "forcing", "noise_window": 2}, marks=pytest.mark.full),
    ],
)
def test_consistency_speeds_jacobi_up_and_keeps_the_answers(chat_folder, tmp_path, options):
    keys = {
        "options": options,
        "tuning": "lora",
        "steps": 150,
        "model_learning_rate": 0.01,
        "optimizer": "adamw",
    }
    held_out = train(config_of(chat_folder, tmp_path, objective="consistency", **keys), tmp_path / "run")
    before, after = (
        list(pardec.load(each).generate_many(PROMPTS, "jacobi", batch_size=4, max_new_tokens=NEW_TOKENS))
        for each in (chat_folder, tmp_path / "run")
    )
    assert [result.token_ids for result in after] == [result.token_ids for result in before]
    share = 0.8 if options.get("loss") == "forcing" else 0.7  # its schedule leaves every other block clean
    assert sum(result.passes for result in after) < share * sum(result.passes for result in before)
    assert held_out["tokens_per_pass"] == sum(row.decode_tokens for row in after) / sum(row.passes for row in after)
    assert (held_out["collapse"], held_out["base_loss"]) == (None, held_out["base_loss_before"])


@pytest.mark.parametrize(("family", "rank"), [("gemma3_text", 2), ("gpt2", 2), ("gpt2", None)])
def test_an_export_gives_transformers_the_logits_of_the_model_in_training(tmp_path, family, rank):
    import torch
    from transformers import AutoModelForCausalLM

    rng, tokens = np.random.default_rng(0), np.arange(3, 20)[None]
    tuned = TunedModel(
        Checkpoint(save_model(tmp_path / "base", family, shard="50KB", **({} if family == "gpt2" else MIXED_LAYERS))),
        Kernels(),
        rank,
        remat=True,
    )
    learnt, fixed = tuned.load(rng)
    learnt = {name: np.array(x) + rng.normal(0, 0.05, x.shape).astype(np.float32) for name, x in learnt.items()}
    tuned.export(learnt, tmp_path / "tuned", tuned.checkpoint.masking)

    @jax.jit
    def logits(arrays):
        model = tuned.build(arrays)
        return model.logits(model(tokens, tokens - 3, Rule.causal(tokens, tokens > 0), model.empty_cache(1, 0))[0])

    base, exported = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name)(torch.tensor(tokens)).logits.detach()
        for name in ("base", "tuned")
    )
    np.testing.assert_allclose(logits(fixed | learnt), exported, atol=2e-4)
    assert abs(base - exported).max() > 0.1


@pytest.mark.full
def test_accumulation_and_rematerialisation_change_nothing_and_a_tuned_base_is_its_heads_model(chat_folder, tmp_path):
    keys = {
        "objective": "blockwise",
        "options": {"hidden_width": 16},
        "tuning": "full",
        "optimizer": "adamw",
        "steps": 3,
    }
    keys |= {"data": "sums", "answers": "given", "examples": 9, "held_out": 2, "max_new_tokens": 4}
    train(config_of(chat_folder, tmp_path, **keys), tmp_path / "whole")
    train(config_of(chat_folder, tmp_path, **keys, accumulation=2, remat=True), tmp_path / "parts")
    for whole, parts in zip(metrics_of(tmp_path / "whole"), metrics_of(tmp_path / "parts"), strict=True):
        assert all(parts[name] == pytest.approx(whole[name], rel=1e-3) for name in ("loss", "gradient_norm"))
    assert pardec.load(draft=tmp_path / "parts", lazy=True).base == str(chat_folder)
    with pytest.raises(pardec.UsageError, match=f"trained for the tuned {chat_folder}"):
        pardec.load(chat_folder, draft=tmp_path / "parts")


def test_the_next_token_loss_against_the_base_is_the_divergence_from_it(collected):
    objective, base = ConsistencyObjective(block=BLOCK, next_token_target="base"), tiny_model("xla")
    tuned = tiny_transformer(Kernels(), embedding_scale=0.9)
    batch = objective.batch([collected], (30, 25), np.random.default_rng(0))
    metrics = jax.jit(objective.losses)(Networks(tuned, None, base.engine.model), batch)[1]
    other = types.SimpleNamespace(engine=types.SimpleNamespace(model=tuned))
    laws = [scipy.special.softmax(next_logits(each, collected.tokens)[4:29].astype(float), 1) for each in (base, other)]
    assert metrics["next_token_loss"] == pytest.approx(scipy.special.rel_entr(*laws).sum(1).mean(), rel=1e-2)


def test_repetition_and_loss():
    assert (count_4grams([1, 2, 1, 2, 1, 2, 1]), count_4grams([1, 2])) == ((2, 4), (0, 0))
    law = np.array([[0.5, 0.5], [0.9, 0.1]])
    assert summed_loss(table_model(np.log(law)), Request(0, [0, 1], 3), [1, 0, 1]) == pytest.approx(
        -np.log(0.1 * 0.9 * 0.5)
    )
    verdicts = [Quality(*each).collapse(Quality(0.3, 0.5)) for each in ((0.34, 0.54), (0.36, 0.4), (0.3, 0.56))]
    assert [verdict and verdict[:8] for verdict in verdicts] == [None, "repeated", "the base"]


@pytest.fixture
def collapsed(chat_folder, tmp_path):
    """A workdir whose model says the same token for ever."""
    folder = shutil.copytree(chat_folder, tmp_path / "run" / "model")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": 0 * weights["lm_head.weight"]}, folder / "model.safetensors")
    about = {
        "format_version": 1,
        "base": str(chat_folder),
        "config": {"answers": "generated"},
        "finished": True,
        "has_head": False,
        "tunes_model": True,
    }
    (tmp_path / "run" / "training.json").write_text(json.dumps(about))
    return tmp_path / "run"


def test_a_second_round_is_judged_by_the_model_that_the_first_began_with(chat_folder, collapsed, tmp_path):
    config = config_of(collapsed, tmp_path, objective="consistency", tuning="lora", steps=1, optimizer="adamw")
    assert train(config, tmp_path / "second")["collapse"].startswith("repeated 4-grams rose")
    assert pardec.load(tmp_path / "second", lazy=True).base == str(chat_folder)


def test_bench_flags_a_model_that_has_collapsed(collapsed):
    done = run("bench", "--model", collapsed, "--strategy=jacobi", "--prompt=Hello", "--max_new_tokens=20")
    rows = {
        line.split("|")[1].strip(): line for line in done.stdout.split("## ")[1].splitlines() if line.startswith("|")
    }
    assert "YES" in rows["jacobi"] and "YES" not in rows["jacobi (untuned)"]
    assert "COLLAPSE of jacobi: repeated 4-grams rose" in done.stderr
