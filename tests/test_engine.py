"""Stopping, penalties and sampling on models whose output is known. Each case is a fault that other decoders had."""

import collections
import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from fakes import Counter, Scripted, constant_model, counting_model, plain_greedy, table_model, tiny_model

import pardec
from pardec.drafting.drafter import Drafter
from pardec.drafting.tree import Tree
from pardec.runtime.settings import Settings

PROMPT = [1, 2, 3]


def test_an_end_token_in_any_slot_ends_text_stream_and_counters():
    model = counting_model()
    for end in range(4, 15):
        model.end_tokens = (60, end)
        stream = model.stream(PROMPT, Counter())
        assert "".join(stream) == stream.result.text == "".join(f"<{token}>" for token in range(4, end))
        assert (stream.result.token_ids, stream.result.finish_reason) == (list(range(4, end + 1)), "stop")
        assert (stream.result.decode_tokens, stream.result.passes) == (end - 3, math.ceil((end - 3) / 9))


def test_an_end_token_in_the_prompt_or_a_rejected_draft_ends_nothing():
    assert counting_model([9]).generate([5, 9, 7, 1, 5], "lookup").token_ids == [6, 7, 8, 9]
    assert counting_model().generate([5, 9, 7, 1, 5], "lookup", max_new_tokens=6).token_ids == [6, 7, 8, 9, 10, 11]


def test_the_limit_in_any_slot():
    model = counting_model()
    for limit in (1, 2, 8, 9, 10):
        result = model.generate(PROMPT, Counter(), max_new_tokens=limit)
        assert (result.token_ids, result.finish_reason) == (list(range(4, 4 + limit)), "length")


@pytest.mark.parametrize(("end", "last", "reason"), [(6, 6, "stop"), (8, 8, "stop"), (9, 8, "length")])
def test_an_end_token_and_the_limit_in_one_pass(end, last, reason):
    result = counting_model([end]).generate(PROMPT, Counter(), max_new_tokens=5)
    assert (result.token_ids, result.finish_reason) == (list(range(4, last + 1)), reason)


@pytest.mark.parametrize(
    ("stop", "last", "text"), [("5><6", 6, "<4><"), ("9><20><", 21, "<18><1"), ("<40>", 40, "<39>")]
)
def test_a_stop_string_cuts_text_ids_and_counters_alike(stop, last, text):
    model = counting_model()
    for strategy, width in [(Counter(15), 16), ("autoregressive", 1)]:
        stream = model.stream(PROMPT, strategy, stop=["<7>x", stop], max_new_tokens=60)
        assert "".join(stream) == stream.result.text
        assert stream.result.text.endswith(text)
        assert (stream.result.token_ids, stream.result.finish_reason) == (list(range(4, last + 1)), "stop")
        assert (stream.result.decode_tokens, stream.result.passes) == (last - 3, math.ceil((last - 3) / width))


def test_a_stop_string_halts_only_its_own_row():
    results = counting_model().generate_many([[20], [1]], Counter(2), batch_size=2, stop="<3>", max_new_tokens=30)
    assert [result.token_ids for result in results] == [list(range(21, 51)), [2, 3]]


@pytest.mark.parametrize("draft", [(0,) * 12, (3, 0, 1, 2, 0, 0, 0, 0, 0, 0, 0, 0)])
def test_the_penalty_counts_every_token_of_a_pass(draft):
    model = constant_model([2.0, 1.9, 1.8, 0])
    result = model.generate([3], Scripted(draft, 4, 4), repetition_penalty=1.5, max_new_tokens=5)
    assert result.token_ids == [0, 1, 2, 0, 0]
    assert result.passes == (1 if draft[0] else 3)


@pytest.mark.parametrize("right", [0, 2, 4])
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_scripted_drafts_give_plain_greedy_in_the_expected_passes(kernels, right):
    model, prompt = tiny_model(kernels), [5, 1, 9, 9, 2, 7]
    expected = plain_greedy(model, prompt, 40)
    result = model.generate(prompt, Scripted((*prompt, *expected), 4, right), max_new_tokens=40)
    assert (result.token_ids, result.passes) == (expected, math.ceil(40 / (right + 1)))


def test_a_draft_wider_than_the_room_left_in_the_context():
    model, prompt = tiny_model(context=32), [*range(20), *range(7)]
    expected = plain_greedy(model, prompt, 5)
    assert model.generate(prompt, Scripted((*prompt, *expected), 8, 8)).token_ids == expected


def test_a_prompt_of_several_chunks():
    model, rng = tiny_model(context=600), np.random.default_rng(0)
    prompts = [rng.integers(0, model.vocab_size, length).tolist() for length in (128, 129, 130, 520)]
    results = model.generate_many(prompts, batch_size=2, max_new_tokens=6)
    assert [result.token_ids for result in results] == [plain_greedy(model, prompt, 6) for prompt in prompts]


@dataclasses.dataclass(frozen=True)
class Twins(Drafter):
    """Two equal siblings, of which only the second has the right child. The last nodes are no tokens at all."""

    name = "twins"

    def propose(self, state, row):
        tokens = jnp.array([0, row.root + 1, row.root + 1, 0, row.root + 2, -1, 10**6])
        return Tree(tokens, jnp.array([0, 0, 0, 1, 2, 4, 4]), jnp.ones(7, bool), jnp.ones(7))


def test_the_longest_matching_path_wins():
    result = counting_model().generate(PROMPT, Twins(), max_new_tokens=9)
    assert (result.token_ids, result.passes) == (list(range(4, 13)), 3)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 3},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.3},
        {"temperature": 2.0, "top_k": 5, "top_p": 0.8, "min_p": 0.6, "repetition_penalty": 1.6},
    ],
)
def test_pairs_of_samples_have_the_distribution_of_transformers(settings):
    table = np.random.default_rng(1).normal(size=(6, 6)).astype(np.float32)
    stages = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0)),
            transformers.TemperatureLogitsWarper(settings["temperature"]),
            transformers.TopKLogitsWarper(settings.get("top_k", 6)),
            transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
            transformers.MinPLogitsWarper(settings.get("min_p", 0.0)),
        ]
    )

    def distribution(tokens):
        return stages(torch.tensor([tokens]), torch.tensor(table[tokens[-1:]])).double().softmax(-1)[0].numpy()

    if "repetition_penalty" not in settings:  # which is a processor, and shows in the draws below
        probabilities = Settings(**settings).sampler().probabilities(jnp.array(table[0]))
        np.testing.assert_allclose(probabilities, distribution([0]), atol=1e-6)

    draws = 4000
    expected = {(a, b): draws * distribution([0])[a] * distribution([0, a])[b] for a, b in np.ndindex(6, 6)}
    expected = {pair: count for pair, count in expected.items() if count}
    results = table_model(table, context=8).generate_many(
        [[0]] * draws, "jacobi", batch_size=500, max_new_tokens=2, **settings
    )
    counts = collections.Counter(tuple(result.token_ids) for result in results)
    assert set(counts) <= set(expected)
    assert scipy.stats.chisquare([counts[pair] for pair in expected], list(expected.values())).pvalue > 1e-3


def test_samples_depend_on_the_seed_and_the_index():
    model = constant_model([0.0] * 8)
    outputs = [
        tuple(model.generate([0], "autoregressive", temperature=1, max_new_tokens=20, seed=seed, index=index).token_ids)
        for seed, index in [(0, 0), (0, 1), (1, 0), (2**32 - 1, 0), (0, 0)]
    ]
    assert len(set(outputs)) == 4
    assert outputs[0] == outputs[-1]


def test_extreme_settings_are_greedy_and_not_nan():
    model = constant_model([30.0, 31.0, -5.0])
    for settings in ({"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-60}, {"temperature": 1, "min_p": 1.0}):
        assert model.generate([0], "autoregressive", max_new_tokens=5, **settings).token_ids == [1] * 5


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([64], {}, "token 64"),
        ([1] * 128, {}, "128 tokens and the model's context is 128"),
        ([1] * 100, {"max_new_tokens": 29}, "from 29 to 28"),
        (["one", "two"], {}, "generate_many"),
        ("text", {}, "no tokenizer"),
        ([1], {"max_new_tokens": 0}, "at least 1"),
        ([1], {"temperature": float("nan")}, "temperature must be"),
        ([1], {"top_p": 0}, "above 0"),
        ([1], {"top_k": 2.5}, "whole number"),
        ([1], {"stop": [""]}, "not empty"),
        ([1], {"temprature": 1}, "Did you mean temperature"),
        ([1], {"strategy": pardec.Jacobi}, "an instance"),
    ],
)
def test_bad_arguments(prompt, options, message):
    with pytest.raises(pardec.UsageError, match=message):
        counting_model().generate(prompt, **options)
