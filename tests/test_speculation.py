"""Drafting with a model: what is accepted, against plain loops and known rates."""

import dataclasses
import functools
import itertools
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import edit_json, save_model
from commands import records, run
from fakes import next_logits, plain_greedy, tiny_model

import pardec
from pardec.kernels import choose_kernels
from pardec.models.draft import StoredModel
from pardec.models.tiny import TINY, tiny_transformer, tiny_weights
from pardec.runtime.settings import Settings
from pardec.text.tokenizer import Tokenizer

PROMPT, NEW = [3, 9, 14, 1, 7, 20], 41
CHAIN = "branches=1,depth=4,nodes=5,min_score=0"


@functools.cache
def with_draft(**differences):
    draft = StoredModel(dataclasses.replace(TINY, **differences), tiny_weights(), TINY.vocab_size)
    sizes = {"vocab_size": TINY.vocab_size, "context": TINY.context, "end_tokens": (), "kernels": choose_kernels()}
    return pardec.LanguageModel(
        lambda: tiny_transformer(choose_kernels()), Tokenizer(), heads={"model": draft}, **sizes
    )


def decode(model, spec, **settings):
    result = model.generate(PROMPT, spec, max_new_tokens=NEW, **settings)
    assert result.token_ids == tiny_model().generate(PROMPT, "autoregressive", max_new_tokens=NEW, **settings).token_ids
    return result


@pytest.mark.parametrize("settings", [pytest.param({}, marks=pytest.mark.full), {"temperature": 1.0, "top_p": 0.9}])
@pytest.mark.parametrize("spec", [f"speculative:{CHAIN}", f"self_speculative:bits=16,{CHAIN}", "draft_chain"])
def test_a_draft_that_equals_the_target_is_always_right(spec, settings):
    result = decode(with_draft(), spec, **settings)
    assert result.passes == 9 and result.draft_passes in (8 * 4, 9 * 4)  # the last step needs no draft


def test_a_draft_model_merges_like_any_drafter():
    model = with_draft(layers=TINY.layers[:1])
    alone, merged = (
        decode(model, f"{names}:branches=1,depth=2,nodes=16,min_score=0")
        for names in ("speculative", "speculative+lookup")
    )
    lookup = decode(model, "lookup:nodes=16,min_score=0")
    assert merged.passes < min(alone.passes, lookup.passes) and merged.draft_passes > 0 == lookup.draft_passes


def test_a_chain_gains_what_a_plain_loop_gains():
    layers = TINY.layers[:1]
    draft = pardec.LanguageModel(
        lambda: tiny_transformer(choose_kernels(), layers=layers),
        Tokenizer(),
        vocab_size=24,
        context=128,
        end_tokens=(),
    )
    text = PROMPT + plain_greedy(tiny_model(), PROMPT, NEW)
    agrees, expected = list(next_logits(draft, text).argmax(1)[len(PROMPT) - 1 : -1] == text[len(PROMPT) :]), []
    while len(expected) < NEW:
        run_length = len(list(itertools.takewhile(bool, agrees[len(expected) :][:4])))
        expected += [len(set(expected)) + 1] * (run_length + 1)
    chain, tree = (
        decode(with_draft(layers=layers), f"speculative:{each}") for each in (CHAIN, "nodes=24,beam=6,min_score=0")
    )
    assert chain.token_passes == decode(with_draft(layers=layers), "draft_chain").token_passes == expected[:NEW]
    assert 9 < tree.passes < chain.passes < NEW


@pytest.mark.full
def test_a_tree_holds_the_drafts_own_choices_and_an_unsure_draft_stops():
    model = with_draft(layers=TINY.layers[:1])
    draft = pardec.LanguageModel(
        lambda: model.engine.heads["model"], Tokenizer(), vocab_size=24, context=128, end_tokens=()
    )
    traced = pardec.trace(model, PROMPT, "speculative:nodes=12,branches=2,min_score=0", max_new_tokens=NEW).result
    text = PROMPT + traced.token_ids
    for call in traced.calls:
        for node in np.flatnonzero(call.mask.diagonal())[1:]:
            *path, token = call.tokens[call.mask[node]].tolist()
            assert token in np.argsort(-next_logits(draft, text[: call.positions[0]] + path)[-1])[:2]
    careful = decode(model, "speculative:nodes=12,branches=2,min_score=0.6")
    assert careful.positions / careful.passes < 0.6 * traced.positions / traced.passes


def test_lookup_lets_one_pass_of_the_draft_give_several_tokens():
    counting = with_draft().with_end_tokens(())
    network = tiny_transformer(choose_kernels(), counting=True)
    counting.engine = counting.engine.with_weights_of(network, {"model": network})
    prompt = [*range(24), 0, 1, 2]
    passes = [
        counting.generate(
            prompt, f"speculative:depth=1,nodes=8,beam=6,lookup={on},min_score=0.01", max_new_tokens=16
        ).passes
        for on in (False, True)
    ]
    assert passes[0] == 8 and passes[1] <= 3


@pytest.mark.full
def test_a_trimmed_draft_guesses_only_its_vocabulary():
    traced = pardec.trace(with_draft(), PROMPT, f"speculative:{CHAIN},vocabulary=10", max_new_tokens=NEW).result
    assert max(call.tokens[1:].max() for call in traced.calls) == 9
    assert traced.token_ids == plain_greedy(tiny_model(), PROMPT, NEW)


def test_a_draft_stops_at_the_end_of_its_context():
    result = decode(with_draft(context=16), f"speculative:{CHAIN}")
    assert result.token_passes[:12] == [1] * 5 + [2] * 5 + [3] * 2 and result.passes == 3 + NEW - 12


@pytest.mark.parametrize(("target", "draft"), [(272, 264), pytest.param(264, 272, marks=pytest.mark.full)])
def test_vocabularies_may_be_padded_differently(chat_folder, tmp_path, target, draft):
    folders = [
        save_model(shutil.copytree(chat_folder, tmp_path / str(size)), "llama", vocab_size=size)
        for size in (target, draft)
    ]
    model = pardec.load(folders[0], draft=folders[1])
    table = pardec.benchmark(model, "autoregressive", [[5, 6]], max_new_tokens=2, passes_only=True)
    assert f"with drafts from {folders[1]}," in table.caption()
    settings = {"max_new_tokens": 30, "temperature": 2.0}
    assert (
        model.generate("Hi", "speculative", **settings).token_ids
        == model.generate("Hi", "autoregressive", **settings).token_ids
    )


def test_another_tokenizer_is_named_by_a_token_and_refused(chat_folder, tmp_path, caplog):
    other = shutil.copytree(chat_folder, tmp_path / "other")
    edit_json(other / "config.json", max_position_embeddings=16)
    pardec.load(chat_folder, draft=other, lazy=True)
    assert "context is 16" in caplog.text
    content = json.loads((other / "tokenizer.json").read_text())
    pieces = content["model"]["vocab"]
    pieces["a"], pieces["b"] = pieces["b"], pieces["a"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    model = pardec.load(chat_folder, draft=other, lazy=True)
    assert re.search(rf"token {pieces['b']} is 'a' for .* and 'b' for the draft", caplog.text)
    with pytest.raises(pardec.UsageError, match=r"tokenizers differ.* tli"):
        model.strategy("speculative")


@pytest.mark.full
def test_fewer_bits_agree_less_often_and_never_change_the_target():
    before = [np.array(weight) for weight in tiny_model().engine.weights]
    eight, four = (decode(tiny_model(), f"self_speculative:bits={bits},{CHAIN}").passes for bits in (8, 4))
    assert eight <= 11 and eight < four < 20
    assert all(map(np.array_equal, before, tiny_model().engine.weights))


IDLE = {(1, "down"), (2, "attention_output"), (3, "attention_output"), (3, "down")}


@functools.cache
def with_idle_parts(idle=frozenset(IDLE), layers=6):
    """Some attentions and MLPs add nothing, and the others a lot."""

    def weights(module, tensor, shape, layer=None):
        scale = 0 if (layer, module) in idle else 2 if module in ("down", "attention_output") else 1
        return scale * tiny_weights()(module, tensor, shape, layer)

    config = dataclasses.replace(TINY, layers=TINY.layers[1:] * layers, context=512)
    network = pardec.models.Network.read(config, choose_kernels(), weights)
    return pardec.LanguageModel(lambda: network, Tokenizer(), vocab_size=24, context=512, end_tokens=())


def final_skipping(model, spec, new_tokens):
    settings = Settings(max_new_tokens=new_tokens, temperature=0.7)
    run = model.begin([model.request(PROMPT, settings)], 1, model.strategy(spec), settings)
    passes = run.finish().counters.passes[0, len(PROMPT) : len(PROMPT) + new_tokens]
    return jax.tree.map(lambda field: field[0], run.state.skipping), passes


def test_a_copy_rescores_its_favourites_with_the_exact_head():
    model = tiny_model()
    target, copy = model.engine.resource(pardec.SelfDraft()), model.engine.resource(pardec.SelfDraft(4))
    hidden = jnp.asarray(np.random.default_rng(0).normal(size=(2, 3, TINY.width)), jnp.float32)
    ids, rounded = jnp.arange(24).reshape(2, 3, 4), copy.logits(hidden)
    exact, coarse = (jnp.take_along_axis(each, ids, 2) for each in (target.logits(hidden), rounded))
    assert np.abs(exact - coarse).max() > 0.01
    np.testing.assert_allclose(coarse + copy.rounding_errors(rounded, hidden, ids), exact, atol=1e-4)


def test_an_end_token_is_not_fed():
    model = with_draft()
    tokens = model.generate(PROMPT, "autoregressive", max_new_tokens=4, temperature=5.0).token_ids
    ending = model.with_end_tokens(tokens[2:3])
    found = ending.generate(PROMPT, "speculative:branches=1,min_score=0", max_new_tokens=20, temperature=5.0)
    assert (found.token_ids, found.passes, found.positions) == (tokens[:3], 1, 3)


def test_the_search_finds_the_parts_that_do_nothing():
    search, passes = final_skipping(
        with_idle_parts(), f"self_speculative:method=skip,skip_share=0.5,search_every=1,{CHAIN}", 500
    )
    assert {(layer, ("attention_output", "down")[part]) for layer, part in np.argwhere(search.skipped)} == IDLE
    assert passes[-1] - passes[-51] <= 11 < 20 < passes[49]


def test_the_exit_moves_to_the_last_layer_that_matters():
    idle = frozenset(itertools.product((2, 3, 4, 5), ("down", "attention_output")))
    tally, passes = final_skipping(with_idle_parts(idle), f"self_speculative:method=exit,{CHAIN}", 150)
    assert (tally.hits / tally.trials > 0.9).tolist() == [False, True, True, True, True]
    assert passes[-1] - passes[-51] <= 11


def test_skipped_work_is_not_done():
    calls = []

    @dataclasses.dataclass(frozen=True)
    class Counting(pardec.kernels.xla.Kernels):
        def linear(self, x, matrices, *others, **options):
            jax.debug.callback(lambda: calls.append(len(matrices)))
            return super().linear(x, matrices, *others, **options)

    draft, zeros = pardec.Draft(tiny_transformer(Counting()), 24), jnp.zeros((1, 1), jnp.int32)
    operands = zeros, zeros, zeros, jnp.ones((1, 1, 1), bool), draft.empty_cache(1, 4), draft.empty_scratch(1, 1)
    jax.block_until_ready(jax.jit(draft.extend)(*operands, jnp.array([[[False, True], [True, True]]])))
    jax.effects_barrier()
    assert sorted(calls) == [1, 3]


@pytest.mark.full
def test_the_command_speculates_and_says_what_auto_chose(chat_folder, tmp_path):
    flags = [
        "--model",
        chat_folder,
        "--draft",
        chat_folder,
        "--prompt=Hi",
        "--max_new_tokens=24",
        "--output",
        tmp_path / "out",
    ]
    done = run("decode", *flags)
    (record,) = records(tmp_path / "out")
    assert f"chose      {record['plan']}" in done.stderr and record["strategy"].startswith("auto")
    assert record["token_ids"] == pardec.load(chat_folder).generate("Hi", "autoregressive", max_new_tokens=24).token_ids
    assert "no strategy uses it. Use --strategy auto" in run("decode", *flags, "--strategy=self_speculative").stderr


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("speculative", "Add --draft MODEL"),
        ("speculative+lookup", "Add --draft MODEL"),
        ("speculative:depth=32,beam=32,branches=16", "within 4096"),
        ("speculative:verifier=block,branches=2", "takes a chain"),
        ("speculative:verifier=rejection,nodes=4", "Leave out nodes"),
        ("speculative:bits=5", "Choices: 16, 4, 8"),
        ("self_speculative:skip_share=0.2", "Add method=skip"),
        ("self_speculative:method=exit,exit_layer=3", "has 2 layers"),
    ],
)
def test_mistakes(spec, message):
    with pytest.raises(pardec.UsageError, match=message):
        tiny_model().generate(PROMPT, spec)
