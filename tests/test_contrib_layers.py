"""The papers that draft with the target's own layers or cache."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from fakes import plain_greedy, tiny_model
from papers import fed

import pardec
from pardec.contrib._bayesian import Search, largest
from pardec.contrib.dynamic_exit import DynamicExit, Tally
from pardec.contrib.free import fitted_threshold
from pardec.contrib.quant_spec import rounded
from pardec.kernels import choose_kernels
from pardec.models.network import Network
from pardec.models.tiny import TINY, tiny_weights
from pardec.runtime.registry import parse_strategy
from pardec.runtime.settings import Settings
from pardec.text.tokenizer import Tokenizer

PROMPT = [3, 17, 5, 9, 1, 20, 11]


@functools.cache
def with_idle_layers(layers, idle=(), kernels="auto"):
    """The idle layers add nothing to the residual stream."""

    def weights(module, tensor, shape, layer=None):
        scale = 3 * (layer not in idle) if module in ("attention_output", "down") else 1
        return tiny_weights()(module, tensor, shape, layer) * np.float32(scale)

    config = dataclasses.replace(TINY, layers=TINY.layers[1:] * layers)
    network = Network.read(config, choose_kernels(kernels), weights)
    return pardec.LanguageModel(lambda: network, Tokenizer(), vocab_size=24, context=128, end_tokens=())


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_range_of_layers_goes_from_one_layers_input_to_anothers(kernels):
    @jax.jit
    def both_ways(network):
        tokens, positions, mask = jnp.array([PROMPT]), jnp.arange(7)[None], jnp.tri(7, dtype=bool)[None]
        cache = network(tokens, positions, mask, network.empty_cache(1, 16))[1].commit(positions >= 0)
        whole = network(tokens, 7 + positions, mask, cache)[1].layer_inputs[3]
        first = network.run_layers(range(1), tokens, 7 + positions, mask, cache)
        return whole, network.run_layers(range(1, 3), first, 7 + positions, mask, cache)

    np.testing.assert_allclose(*both_ways(with_idle_layers(4, kernels=kernels).engine.model), atol=1e-4)


def test_dynamic_exit_finds_the_first_layer_that_decides_and_then_drafts_in_full():
    model = with_idle_layers(6, idle=(2, 3, 4, 5))
    result = model.generate(PROMPT, "dynamic_exit:depth=4", max_new_tokens=60)
    assert result.token_ids == plain_greedy(model, PROMPT, 60)
    assert result.tokens_per_pass > 2


def test_dynamic_exit_stops_below_the_midpoint_of_hits_and_misses():
    class Tallied(DynamicExit):
        def start(self, rows):
            counts = jnp.full((1, 5, 2), 1e6).at[0, :, 1].set(jnp.array([0, 1e6, 0, 0, 0]))
            return Tally(counts, counts * jnp.array([0.2, 0.8]))

    model = with_idle_layers(6, idle=(2, 3, 4, 5))  # so the exit's confidence is the target's
    result, passes = fed(model, PROMPT, Tallied(depth=6, decay=1), max_new_tokens=60, logprobs=True)
    starts = np.searchsorted(result.token_passes, np.arange(1, 7))
    is_unsure = np.exp(result.logprobs) < 0.5
    expected = [1 + np.append(is_unsure[start : start + 5], True).argmax() for start in starts]
    assert list(map(len, passes[:6])) == expected and len(set(expected)) > 1


def test_free_keeps_confident_shallow_tokens_unverified():
    deep = with_idle_layers(4)
    shallow = plain_greedy(with_idle_layers(4, idle=(2, 3)), PROMPT, 7)
    always, never = (deep.generate(PROMPT, f"free:threshold={t},adaptive=false", max_new_tokens=12) for t in (0, 1))
    assert always.token_ids[:7] == shallow != never.token_ids[:7]
    assert never.token_ids == plain_greedy(deep, PROMPT, 12)


def test_frees_threshold_is_where_two_fitted_betas_say():
    laws = scipy.stats.beta(2, 4), scipy.stats.beta(8, 2)
    moments = jnp.array([[100 * law.moment(order) for order in range(3)] for law in laws])
    grid = np.linspace(0.3, 0.9, 10)
    expected = grid[(laws[1].pdf(grid) / (laws[0].pdf(grid) + laws[1].pdf(grid)) > 0.4).argmax()]
    assert [fitted_threshold(each, 0.9) for each in (moments, moments / 100)] == pytest.approx([expected, 0.9])


def test_swift_searches_across_prompts_and_widens_by_confidence():
    model = with_idle_layers(4, idle=(2,))  # it starts by skipping layer 1
    spec = "swift:skip_share=0.5,window=24,keep=true"
    for _ in range(2):
        result, passes = fed(model, PROMPT, spec, max_new_tokens=60, logprobs=True)
    (search,) = model.engine.legacies[parse_strategy(spec)]
    assert (result.token_ids, search.best.tolist()) == (plain_greedy(model, PROMPT, 60), [False, False, True, True])
    confidences = np.exp(result.logprobs)[np.searchsorted(result.token_passes, np.arange(1, 13))]
    expected = [3 if c > 0.95 else 5 if c > 0.8 else 8 if c > 0.5 else 10 for c in confidences]
    assert [sum(depth == 1 for depth, _ in nodes) for nodes in passes[:12]] == expected and len(set(expected)) > 1


def test_swifts_bayesian_step_beats_all_its_random_trials():
    rng = np.random.default_rng(0)
    values = rng.normal(size=20)
    tried = np.array(largest(rng.random((128, 20)), 9))
    scores = np.where(np.arange(128) < 48, tried @ values, np.nan)
    best = tried[np.nanargmax(scores)]
    found = jax.jit(Search.most_promising)(Search(best, 0, 48, 0, tried, scores), jax.random.key(0))
    assert found.sum() == 9 and found @ values > np.nanmax(scores)


def test_quant_specs_halves_have_the_errors_of_4_and_8_bits():
    exact = np.random.default_rng(0).normal(size=(2, 1, 1, 32, 2, 8)).astype(np.float32)
    for halves, steps in ((1, 2 * 15), (2, 16 * 15)):
        for x, found, axis in zip(exact, jax.jit(rounded, static_argnums=2)(*exact, halves), (2, 4), strict=True):
            assert 0.4 < (np.abs(found - x) / np.ptp(x, axis, keepdims=True)).max() * steps < 1.001


def test_quant_spec_rounds_old_groups_for_target_and_draft():
    model = tiny_model()
    settings = Settings(max_new_tokens=14)

    def finished(spec):
        run = model.begin([model.request(PROMPT * 2, settings)], 1, parse_strategy(spec), settings)
        return run.finish(), run._loop

    (plain, exact), (progress, loop) = finished("autoregressive"), finished("quant_spec:group=8,depth=2")
    first_group = [each[None, :, :8] for each in exact.cache.entries_of(1)]
    for cache, halves in ((loop.cache, 2), (loop.state[0], 1)):
        keys, values = cache.entries_of(1)
        np.testing.assert_allclose(
            [keys[:, :8], values[:, :8]], np.squeeze(rounded(*first_group, halves), 1), atol=1e-5
        )
    recent = slice(int(loop.state[1][0]), int(loop.state[0].length[0]))
    np.testing.assert_array_equal(loop.state[0].entries_of(1).keys[:, recent], loop.cache.entries_of(1).keys[:, recent])
    assert recent.stop - recent.start >= 8 and progress.counters.passes[0, -1] < plain.counters.passes[0, -1] / 2
