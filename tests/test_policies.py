"""Policies on exact denoisers, against closed forms."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from commands import run
from denoisers import END, ITEMS, MASK, OTHER_END, N, X, copying, denoiser, one_hot, replacing, scripted, shuffling

import pardec

FAMILIES = [("diffusion", "diffusion"), ("set_block", "set_block"), ("block_diffusion", "diffusion")]
ADAPTIVE = ["threshold", "entropy_bound", "factor"]
DRAWS = 3000


def sampled(law, policy):
    settings = {"temperature": 1.0, "max_new_tokens": N, "batch_size": DRAWS // 3}
    return [
        row.token_ids for row in denoiser(law).generate_many([ITEMS] * DRAWS, f"diffusion:policy={policy}", **settings)
    ]


def assert_share(hits, expected):
    assert abs(np.mean(hits) - expected) <= 4 * math.sqrt(expected * (1 - expected) / len(hits))


@pytest.mark.parametrize(("tokens", "valid"), [(1, 1), (2, 0.273), (4, 0.038), (8, 0.0024)])
def test_a_fixed_count_shuffles_validly_as_often_as_it_must(tokens, valid):
    assert_share([sorted(row) == sorted(ITEMS) for row in sampled(shuffling, f"count:{tokens}")], valid)


def test_one_pass_replaces_one_item_only_by_luck_and_never_greedily():
    assert_share([row.count(X) == 1 for row in sampled(replacing, "count:8")], (1 - 1 / N) ** (N - 1))
    assert denoiser(replacing).generate(ITEMS, "diffusion:policy=count:8", max_new_tokens=N).token_ids == ITEMS


def test_each_pass_draws_with_new_noise():
    # With the same noise again, an item that lost at a position would lose there again, and orders would be uneven.
    rows = np.array(sampled(shuffling, "count:1,order=random"))
    for position in (0, N - 1):
        assert_share(rows[:, position] == ITEMS[0], 1 / N)


@pytest.mark.parametrize("policy", ADAPTIVE)
@pytest.mark.parametrize(("kind", "name"), FAMILIES)
def test_adaptive_policies_copy_in_one_pass_and_shuffle_in_n(kind, name, policy):
    copied, shuffled = (
        denoiser(law, kind).generate(ITEMS, f"{name}:policy={policy}", max_new_tokens=N) for law in (copying, shuffling)
    )
    assert (copied.token_ids, copied.passes) == (ITEMS, 1)
    assert (sorted(shuffled.token_ids), shuffled.passes) == (sorted(ITEMS), N)


def unmask_passes(chances, options, tokens=None, ends=()):
    law = scripted(*zip(tokens or [10] * len(chances), chances, strict=True))
    return denoiser(law, ends=ends).generate([0], f"diffusion:{options}", max_new_tokens=len(chances)).unmask_passes


CHANCES = [0.6, 0.95, 0.8, 0.999, 0.85, 0.99]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("policy=count:2", [3, 2, 3, 1, 2, 1]),
        ("policy=count:2,block=3", [2, 1, 1, 3, 4, 3]),
        ("policy=threshold:0.9", [4, 1, 3, 1, 2, 1]),
        # 4 * 0.05 is within 0.7 and 5 * 0.15 is not; then 3 * 0.2 is, and 4 * 0.4 is not.
        ("policy=factor:0.7", [3, 1, 2, 1, 2, 1]),
        # The entropies are 1.59, 0.31, 0.96, 0.01, 0.77 and 0.08, and the largest of those taken is free.
        ("policy=entropy_bound:0.1", [4, 1, 3, 1, 2, 1]),
        ("policy=entropy_bound:0.45", [3, 1, 2, 1, 1, 1]),
        # The floors of 6 cos(30 degrees) and 6 cos(60 degrees) remain.
        ("policy=maskgit:3:0", [3, 2, 3, 1, 3, 2]),
    ],
)
def test_which_pass_unmasks_what(options, expected):
    assert unmask_passes(CHANCES, options) == expected


def test_orders():
    # The most confident, the one with the widest margin, and the one with the least entropy.
    table = np.zeros((32, 16))
    table[1, :6], table[2, :11], table[3, :2] = [0.6, 0.3] + [0.025] * 4, [0.55] + [0.045] * 10, [0.52, 0.48]
    model = denoiser(lambda canvas: jnp.asarray(table))
    for first, order in enumerate(["confidence", "margin", "entropy"]):
        assert model.generate([0], f"diffusion:order={order}", max_new_tokens=3).unmask_passes[first] == 1
    rows = model.generate_many([[0]] * 600, "diffusion:order=random", max_new_tokens=3, batch_size=600)
    assert_share([row.unmask_passes[0] == 1 for row in rows], 1 / 3)


def test_confidence_is_read_before_the_temperature():
    model = denoiser(scripted(*[(10, 0.6)] * 4))
    assert model.generate([0], "diffusion", max_new_tokens=4, temperature=0.05).passes == 4


def uniform_but_for_the_mask(canvas):
    return jnp.ones((len(canvas), 1)) * (0.01 + 0.84 * one_hot(MASK))


@pytest.mark.parametrize("policy", ["threshold", "entropy_bound:0", "factor:0", "maskgit:99"])
def test_without_any_confidence_each_pass_still_unmasks_one_token_and_never_a_mask(policy):
    result = denoiser(uniform_but_for_the_mask).generate(
        [MASK], f"diffusion:policy={policy},block=4", max_new_tokens=10
    )
    assert (len(result.token_ids), result.passes, result.finish_reason) == (10, 10, "length")
    assert MASK not in result.token_ids


@pytest.mark.parametrize("end", [END, OTHER_END])
def test_an_end_counts_only_behind_known_tokens_and_can_be_postponed(end):
    for options, expected in [("", [2, 1]), ("postpone_end=true", [1, 2])]:
        assert unmask_passes([0.6, 0.99], options, [10, end], (END, OTHER_END)) == expected


def test_only_the_answer_is_counted_and_the_cut_saves_positions():
    model = denoiser(scripted(*[(10, 0.6)] * 3, (END, 0.7), *[(END, 0.65)] * 20), ends=(END,))
    whole, cut = (model.generate([0], f"diffusion:block=2,cut_at_end={on}", max_new_tokens=24) for on in (False, True))
    assert whole.token_ids == cut.token_ids == [10, 10, 10, END]
    assert (whole.decode_tokens, whole.passes, whole.positions) == (4, 4, 4 * 25)
    assert (cut.decode_tokens, cut.passes, cut.positions) == (4, 3, 25 + 5 + 5)


def eleven_words(canvas):
    return one_hot(jnp.where(jnp.arange(len(canvas)) <= 11, 10, END))


def test_daedal_grows_until_it_sees_the_end():
    result = denoiser(eleven_words, ends=(END,)).generate([0], "daedal:initial=4,growth=3,end_window=4")
    # Canvases of 4, 7, 10 and 13, of which the last has 2 end tokens in a window of 4.
    assert (result.token_ids, result.passes, result.positions) == ([10] * 11 + [END], 4, 5 + 8 + 11 + 14)


def cramped(canvas):
    """Wants 1, 2, 3, 4, 9 and the end. With less room it knows only the first and the last two."""
    size, places = (canvas >= 0).sum() - 1, jnp.arange(len(canvas))
    known = one_hot(jnp.where(places == size, END, jnp.where(places == size - 1, 9, places)))
    return jnp.where((size < 6) & (places == 2)[:, None], 1 / 15, known)


def test_daedal_replaces_a_doubtful_mask_by_several():
    result = denoiser(cramped, ends=(END,)).generate([0], "daedal:initial=4,growth=3,end_window=2")
    assert (result.token_ids, result.unmask_passes) == ([1, 2, 3, 4, 9, END], [1, 2, 2, 2, 1, 1])


def test_a_policy_of_ones_own(tmp_path):
    @pardec.policy
    def leftmost(seen, tokens=2):
        return seen.masked.cumsum() <= tokens

    assert unmask_passes(CHANCES, "policy=leftmost:4") == [1, 1, 1, 1, 2, 2]
    before = pardec.Diffusion(policy="leftmost")

    @pardec.policy
    def leftmost(seen):  # noqa: F811
        return seen.confidence

    assert pardec.Diffusion(policy="leftmost") != before
    with pytest.raises(pardec.UsageError, match="leftmost's result must hold booleans"):
        unmask_passes(CHANCES, "policy=leftmost")
    del pardec.unmasking.policies.POLICIES["leftmost"]


@pytest.mark.full
def test_the_example_policy_passes_the_checker():
    example = pardec.__path__[0] + "/../examples/spread_out.py"
    done = run("check", "--plugin", example, "--strategy=set_block:policy=spread_out", "--only=no_masks_left")
    assert done.returncode == 0 and "1 ok" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("diffusion:policy=treshold", "Did you mean threshold"),
        ("diffusion:policy=threshold:90", "at most 1"),
        ("diffusion:policy=count:0", "at least 1"),
        ("diffusion:policy=count:2.5", "whole number"),
        ("diffusion:policy=count:2:3", "like count:1"),
        ("set_block:verified=true,policy=count", "no policy"),
        ("set_block:block=9", "up to 8"),
        ("daedal:cache=dual", "Unknown daedal option"),
        ("diffusion+lookup", "cannot be merged"),
    ],
)
def test_mistakes(spec, message):
    with pytest.raises(pardec.UsageError, match=message):
        denoiser(copying, "set_block").generate(ITEMS, spec)


def test_an_unlikely_end_that_is_drawn_ahead_cuts_nothing():
    model = denoiser(scripted((10, 0.99), (10, 0.99), *[(END, 0.09)] * 20), ends=(END,))
    rows = model.generate_many([[0]] * 8, "diffusion:block=1,cut_at_end=true", max_new_tokens=22, temperature=1.0)
    assert all(row.positions == 23 * row.passes for row in rows)


def counts_what_it_sees(canvas):
    return 0.7 * one_hot(jnp.where(jnp.arange(len(canvas)) == 6, END, (canvas >= 0).sum())) + 0.3 / 16


def test_what_is_cut_off_leaves_the_dual_cache_too():
    spec = "diffusion:block=3,cut_at_end=true,cache=dual"
    assert denoiser(counts_what_it_sees, ends=(END,)).generate([0], spec, max_new_tokens=9).token_ids == [
        10,
        7,
        7,
        7,
        7,
        END,
    ]


def test_a_filter_sees_what_was_cut_off_as_it_sees_end_tokens():
    @pardec.policy
    def wary(seen):
        return seen.best(jnp.where(seen.confidence.min() > 0, 1, 99))

    model = denoiser(scripted(*[(10, 0.6)] * 3, *[(END, 0.99)] * 5), ends=(END,))
    assert model.generate([0], "diffusion:policy=wary,cut_at_end=true", max_new_tokens=8).passes == 4
    del pardec.unmasking.policies.POLICIES["wary"]
