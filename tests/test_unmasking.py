"""Caches, soft masks and judges on a tiny transformer, against plain loops that keep no cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from denoisers import tiny_masked, uncached_logs
from fakes import next_logits

import pardec
from pardec.core.row import HOLE
from pardec.runtime.settings import Settings
from pardec.text.batching import Request
from pardec.training.features import Example
from pardec.training.objectives.objective import Setup
from pardec.training.objectives.registry import objective_named
from pardec.training.objectives.tokens import scored_logits
from pardec.unmasking.readings import read

PROMPT, MASK, NEW = [3, 9, 14, 1, 7, 20], 23, 14


def decode(model, spec, **settings):
    return model.generate(PROMPT, spec, max_new_tokens=NEW, logprobs=True, **settings)


def plain_loop(model, labels_for):
    """Blocks of 4, two tokens a pass. `labels_for` a block's start are as many as the pass feeds."""
    canvas, logprobs = np.array(PROMPT + [MASK] * NEW), np.zeros(len(PROMPT) + NEW)
    for start in range(len(PROMPT), len(canvas), 4):
        while holes := [at for at in range(start, min(start + 4, len(canvas))) if canvas[at] == MASK]:
            labels = labels_for(start)[: len(canvas)]
            logs = uncached_logs(model, canvas[: len(labels)], labels)
            for at in sorted(holes, key=lambda at: -logs[at].max())[:2]:
                canvas[at], logprobs[at] = logs[at].argmax(), logs[at].max()
    return canvas[len(PROMPT) :].tolist(), logprobs[len(PROMPT) :]


@pytest.mark.parametrize(
    ("kind", "labels_for", "positions"),
    [
        ("set_block", lambda start: [*range(start), *[start] * 4], 5 + 4 + 2 * (8 + 4) + 6),
        ("block_diffusion", lambda start: [*range(6), *(6 + n // 4 for n in range(start - 2))], 39),
        ("diffusion", lambda start: [0] * 20, 7 * 20),
    ],
)
def test_exact_caches_equal_recomputing_and_storing_a_block_takes_no_pass(kind, labels_for, positions):
    result = decode(tiny_masked(kind), f"{kind.removeprefix('block_')}:policy=count:2,block=4")
    tokens, logprobs = plain_loop(tiny_masked(kind), labels_for)
    assert (result.token_ids, result.passes, result.positions) == (tokens, 7, positions)
    np.testing.assert_allclose(result.logprobs, logprobs, atol=1e-4)


@pytest.mark.parametrize(("cache", "shifted"), [("prefix", False), ("dual", False), ("dual", True), ("prefix", True)])
def test_approximate_caches_are_exact_for_one_layer_and_feed_less(cache, shifted):
    model = tiny_masked("diffusion", shifted, layers=1)
    result = decode(model, f"diffusion:policy=count:2,block=4,cache={cache}")
    tokens, logprobs = plain_loop(model, lambda start: [0] * 20)
    assert result.token_ids == tokens
    np.testing.assert_allclose(result.logprobs, logprobs, atol=1e-4)
    assert result.positions == 4 * 20 + 3 * shifted + (3 * 4 if cache == "dual" else 14 + 10 + 6)


def test_with_two_layers_the_dual_cache_is_approximate():
    exact, cached = (
        decode(tiny_masked("diffusion"), f"diffusion:policy=count:2,block=4,cache={c}") for c in ("none", "dual")
    )
    assert not np.allclose(exact.logprobs, cached.logprobs, atol=1e-3)


def test_lrd_blends_refines_and_stops_early():
    model = tiny_masked("diffusion")
    table = np.array(model.engine.model.embed(jnp.arange(24)[None])[0], np.float64)
    canvas, logs, passes, has_begun = np.array(PROMPT + [MASK] * NEW), None, 0, False
    while (masked := canvas == MASK).any():
        inputs = table[canvas]
        for at in np.flatnonzero(masked) if passes else ():
            order = np.argsort(-logs[at])
            law = np.exp(logs[at, order])
            nucleus, weight = law * (law.cumsum() - law < 0.9), 0.3 * (1 + law @ logs[at, order] / np.log(24))
            inputs[at] = (1 - weight) * table[MASK] + weight * nucleus @ table[order] / nucleus.sum()
        old, logs, passes = logs, uncached_logs(model, inputs.astype(np.float32)).clip(-1e4), passes + 1
        moved = np.inf if old is None else (np.exp(logs) * (logs - old)).sum(1)[masked].mean()
        if has_begun and moved < 0.1:
            canvas[masked] = logs.argmax(1)[masked]
        elif has_begun := has_begun or moved < 0.01 or passes > 3:
            best = np.where(masked, (np.exp(logs) * logs).sum(1), -np.inf).argmax()
            canvas[best] = logs[best].argmax()
    result = decode(model, "lrd:blend=0.3,refinements=3,refined=0.01,settled=0.1")
    assert (result.token_ids, result.passes) == (canvas[len(PROMPT) :].tolist(), passes)
    assert 1 < min(result.unmask_passes) < passes and result.unmask_passes.count(passes) > 1


@pytest.mark.parametrize(("layers", "recomputed", "trust"), [(2, "none", 0.4), (1, 2, 0.8)])
def test_apd_keeps_drafts_while_the_product_agrees(layers, recomputed, trust):
    model, text, passes = tiny_masked("diffusion", True, layers), list(PROMPT), 0
    while room := min(5, len(PROMPT) + NEW - len(text)):
        drafted, passes = uncached_logs(model, text + [MASK] * room)[len(text) :], passes + 1
        draft = drafted.argmax(1).tolist()
        judged = next_logits(tiny_masked("diffusion"), text + draft)[len(text) - 1 : -1]
        agrees = (trust * drafted + (1 - trust) * judged).argmax(1) == draft
        text += draft[: 1 + np.cumprod(agrees[1:]).sum()]
    result = decode(model, f"apd:trust={trust},masks=5,recomputed={recomputed}")
    assert (result.token_ids, result.passes) == (text[len(PROMPT) :], passes)
    assert 3 < passes < NEW


def test_apd_with_full_trust_accepts_every_sample():
    assert decode(tiny_masked("diffusion", True, 2), "apd:trust=1,masks=5", temperature=1.0).passes == 3


def test_verified_drafts_are_the_models_predictions_for_a_block_of_masks():
    model = tiny_masked("set_block")
    traced = pardec.trace(model, PROMPT, "set_block:verified=true", max_new_tokens=NEW).result
    text = PROMPT + traced.token_ids
    assert traced.token_ids == decode(model, "autoregressive").token_ids
    for call in traced.calls[1:-4]:
        root = int(call.positions[0])
        logs = uncached_logs(model, text[:root] + [MASK] * 4, [*range(root), *[root] * 4])
        assert all(
            guess in (MASK, best) for guess, best in zip(call.tokens[1:4], logs[root + 1 :].argmax(1), strict=True)
        )


@pardec.policy
def restless(seen):
    outdated = seen.replacements != seen.tokens
    is_even = jnp.arange(len(outdated)) % 2 == 0
    return pardec.Edit(unmask=seen.best(2), remask=outdated & is_even, rewrite=outdated, max_revisions=2)


TEMPLATE = [MASK, 5, MASK, MASK, 1, 2, 3, 4, MASK, MASK, MASK, MASK, MASK, 9]


def restless_loop(model, labels_for):
    """Applies `restless` to TEMPLATE in blocks of 4. Returns tokens, logprobs and passes by position, and the edits."""
    canvas = np.array(PROMPT + TEMPLATE)
    logprobs, written_in, revisions = np.zeros((3, len(canvas)))
    passes, edits = 0, set()
    for start in range(len(PROMPT), len(canvas), 4):
        free = [at for at in range(start, min(start + 4, len(canvas))) if canvas[at] == MASK]
        passes += not free and model.masking.kind != "diffusion"  # a block model has to cache the given block
        while any(canvas[at] == MASK or revisions[at] < 2 for at in free):
            labels = labels_for(start)[: len(canvas)]
            logs = uncached_logs(model, canvas[: len(labels)], labels)
            passes += 1
            holes = sorted((at for at in free if canvas[at] == MASK), key=lambda at: -logs[at].max())[:2]
            outdated = [at for at in free if canvas[at] not in (MASK, logs[at].argmax()) and revisions[at] < 2]
            if not holes + outdated:
                break
            for at in holes + outdated:
                canvas[at], logprobs[at], written_in[at] = logs[at].argmax(), logs[at].max(), passes
            for at in outdated:
                revisions[at] += 1
                edits.add("rewrite" if (at - start) % 2 else "remask")
                canvas[at] = canvas[at] if (at - start) % 2 else MASK
    return *(each[len(PROMPT) :].tolist() for each in (canvas, logprobs, written_in)), passes, edits


@pytest.mark.parametrize(
    ("model", "spec", "labels_for"),
    [
        (("set_block",), "set_block:", lambda start: [*range(start), *[start] * 4]),
        (("block_diffusion",), "diffusion:", lambda start: [*range(6), *(6 + n // 4 for n in range(start - 2))]),
        (("diffusion", False, 1), "diffusion:cache=prefix,", lambda start: [0] * 20),
        (("diffusion", True, 1), "diffusion:cache=dual,", lambda start: [0] * 20),
        (("diffusion",), "lrd:blend=0,refinements=0,settled=0,order=confidence,", lambda start: [0] * 20),
    ],
)
def test_revising_a_template_through_a_cache_equals_recomputing(model, spec, labels_for):
    model = tiny_masked(*model)
    tokens, logprobs, written_in, passes, edits = restless_loop(model, labels_for)
    assert edits == {"remask", "rewrite"}
    result = decode(model, f"{spec}policy=restless,block=4", template=TEMPLATE)
    assert (result.token_ids, result.unmask_passes, result.passes) == (tokens, written_in, passes)
    np.testing.assert_allclose(result.logprobs, logprobs, atol=1e-4)


def test_apd_drafts_around_a_template():
    model, canvas, done, passes = tiny_masked("diffusion", True, 2), PROMPT + TEMPLATE, len(PROMPT), 0
    while done < len(canvas):
        seen, passes = np.array(canvas[: done + 5]), passes + 1
        drafted = uncached_logs(model, seen)
        text = np.where(seen == MASK, drafted.argmax(1), seen)
        product = 0.4 * drafted + 0.6 * np.roll(next_logits(tiny_masked("diffusion"), text), 1, 0)
        refused = [at for at in np.flatnonzero(seen == MASK)[1:] if product[at].argmax() != text[at]]
        done = min(refused, default=len(seen))
        canvas[:done] = text[:done].tolist()
    result = decode(model, "apd:trust=0.4,masks=5,recomputed=none", template=TEMPLATE)
    assert (result.token_ids, result.passes) == (canvas[len(PROMPT) :], passes) and passes > 3
    is_given = [token != MASK for token in TEMPLATE]
    assert [each == 0 for each in result.unmask_passes] == [each == 0 for each in result.logprobs] == is_given


def test_an_unmasker_of_ones_own_chooses_its_span():
    class ShortSighted(pardec.Unmasker):
        def span(self, canvas, row, cached):
            stop = jnp.minimum(canvas.block.stop + self.block_size(row), canvas.end)
            return super().span(canvas, row, cached)._replace(stop=stop)

    result = decode(tiny_masked("diffusion"), ShortSighted(policy="count:2", block=4))
    tokens, logprobs = plain_loop(tiny_masked("diffusion"), lambda start: [0] * (start + 8))
    assert (result.token_ids, result.positions) == (tokens, 2 * 14 + 2 * 18 + 3 * 20)
    np.testing.assert_allclose(result.logprobs, logprobs, atol=1e-4)


class Replays:
    """Unmasks what training left clean, then notes the logits and unmasks the rest. The answer is in the buffer."""

    def start(self, rows):
        canvas = super().start(rows)
        hidden = jnp.where(canvas.positions < rows.length[:, None], rows.tokens, HOLE)
        return canvas._replace(tokens=hidden, extra=(rows.tokens, jnp.zeros((*rows.tokens.shape, rows.vocab_size))))

    def advance(self, canvas, row, logits, masked):
        (answer, noted), places = canvas.extra, canvas.block.start + jnp.arange(len(masked))
        clean = masked & ~jnp.isin(places, jnp.array(self.noisy))
        noted = noted.at[jnp.where(masked, places, 999)].set(logits, mode="drop")
        canvas = canvas.unmask(jnp.where(clean.any(), clean, masked), answer[places], jnp.ones(len(places)))
        return canvas._replace(extra=(answer, noted))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("set_block", {"block": 4, "smallest_block": 4}),
        ("block_diffusion", {"block": 4}),
        ("diffusion", {"shifted": True, "padding": 0, "random_canvas": 0.0}),
    ],
)
def test_a_blocks_training_logits_equal_its_decoding_logits(kind, options):
    model, answer = tiny_masked(kind, kind == "diffusion"), [4, 11, 2, 2, 19, 8, 0, 13, 6, 21]
    example = Example(np.array(PROMPT + answer), np.arange(16) >= 6)
    setup = Setup(model.engine.model.config, None, [example], None, model.masking)
    batch = objective_named(kind)(**options).fitted(setup).batch([example], (16, 10), np.random.default_rng(5))
    scored = batch.at_mask[0] & (batch.weights[0] > 0)
    positions = batch.positions[0, batch.sources[0, scored]] + model.masking.shifted
    assert 2 < len(positions) < 10 and batch.labels[0, scored].tolist() == example.tokens[positions].tolist()

    base = pardec.SetBlock if kind == "set_block" else pardec.Diffusion
    replays = dataclasses.make_dataclass("Replay", [("noisy", tuple, ())], bases=(Replays, base), frozen=True)
    run = model.begin([Request(0, PROMPT, 10, answer)], 1, replays(noisy=tuple(positions.tolist())), Settings())
    run.finish()
    trained = np.array(scored_logits(model.engine.model, batch, batch.weights > 0))[0, scored]
    np.testing.assert_allclose(run.state.extra[1][0, positions, :MASK], trained[:, :MASK], atol=1e-4)


@dataclasses.dataclass
class GreedyRow:
    tokens: jax.Array

    def sample(self, logits, position):
        return logits.argmax()


def test_a_large_vocabulary_is_read_at_every_wanted_position_of_each_row_and_at_few_others():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(3, 14, 30_000)).astype(np.float32)
    tokens = rng.integers(30_000, size=(3, 16))
    wanted = np.array([[True] * 14, [at in (2, 5, 6, 11, 13) for at in range(14)], [False] * 14])

    reading = jax.vmap(lambda own, *window: read(GreedyRow(own), *window), (0, 0, None, 0))(
        jnp.asarray(tokens), logits, jnp.arange(2, 16), wanted
    )

    logprobs = scipy.special.log_softmax(logits.astype(np.float64), -1)
    probabilities = np.sort(np.exp(logprobs))
    known = np.take_along_axis(logprobs, tokens[:, 2:, None], -1)[..., 0]
    margin = probabilities[..., -1] - probabilities[..., -2]
    expected = (logits.argmax(-1), logprobs.max(-1), known, margin, scipy.special.entr(probabilities).sum(-1))
    for found, right in zip(reading, expected, strict=True):
        np.testing.assert_allclose(found[wanted], right[wanted], atol=1e-4)
    assert (reading.entropy > 0).sum(1).tolist() == [14, 8, 0]
