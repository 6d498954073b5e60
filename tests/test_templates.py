"""A canvas that starts from known tokens among masks. test_unmasking.py has it on a transformer, with caches."""

import json

import numpy as np
import pytest
from denoisers import END, ITEMS, MASK, N, copying, denoiser, scripted, shuffling, tiny_masked
from fakes import tiny_model

import pardec
from pardec.runtime.settings import Settings

HASTY = scripted(*[(END, 0.6)] * 8)  # after the end token, it prefers 0


def test_the_masks_are_predicted_given_the_tokens_on_both_sides():
    template = [MASK, 0, MASK, MASK, MASK, MASK, 1, 2]
    rows = denoiser(shuffling).generate_many([ITEMS] * 20, template=template, temperature=1.0, batch_size=20)
    for row in rows:
        assert sorted(row.token_ids) == sorted(ITEMS) and [row.token_ids[at] for at in (1, 6, 7)] == [0, 1, 2]
        assert row.text == "".join(f"<{token}>" for token in row.token_ids)
        assert (row.prompt_tokens, row.decode_tokens, row.finish_reason) == (N, 5, "stop")


def test_masks_follow_it_up_to_the_limit_and_given_tokens_cost_nothing():
    stream = denoiser(copying).stream(ITEMS, template=np.array([9, pardec.HOLE, 9]), max_new_tokens=5, logprobs=True)
    assert "".join(stream) == "<9><7><9><0><5>"
    record = json.loads(json.dumps(stream.result.record()))
    assert (record["unmask_passes"], record["decode_tokens"], record["finish_reason"]) == ([0, 1, 0, 1, 1], 3, "length")
    assert (record["passes"], record["logprobs"][0]) == (1, 0)
    assert json.loads(json.dumps(Settings(template=np.array([9, MASK])).record()))["template"] == [9, MASK]


@pytest.mark.parametrize("spec", ["diffusion", "diffusion:cut_at_end=true"])
def test_no_end_token_cuts_it_off(spec):
    model = denoiser(HASTY, ends=(END,))
    assert model.generate([0], spec, template=[MASK, MASK, 5], max_new_tokens=6).token_ids == [0, 0, 5, END]
    ended = model.generate([0], spec, template=[MASK, END, END])
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([0, END], "<0>", "stop")


def test_a_stop_string_may_lie_in_it():
    result = pardec.trace(denoiser(HASTY, ends=(END,)), [0], template=[4, 5, MASK], stop="<5>").result
    assert (result.text, result.token_ids, result.unmask_passes, result.decode_tokens) == ("<4>", [4, 5], [0, 0], 0)


@pytest.mark.parametrize(
    ("kind", "spec", "message"),
    [
        (None, "jacobi", "jacobi cannot start from a template. Leave it out"),
        ("set_block", "autoregressive", "autoregressive cannot start from a template"),
        ("set_block", "set_block:verified=true", "set_block cannot keep a template.*Leave out verified"),
        ("diffusion", "daedal", "daedal chooses the canvas's length.*Use --strategy diffusion"),
        ("encoder", "diffusion", "An encoder's prompt is its template"),
    ],
)
def test_a_strategy_that_cannot_keep_it_says_so(kind, spec, message):
    model = denoiser(copying, kind) if kind else tiny_model()
    for call in (model.generate, model.stream, lambda *given, **settings: pardec.trace(model, *given, **settings)):
        with pytest.raises(pardec.UsageError, match=message):
            call([1, MASK], spec, template=[1, MASK])


@pytest.mark.parametrize(
    ("template", "limit", "message"),
    [
        ([], None, "is empty"),
        (7, None, "text or a list of token ids"),
        (["a", MASK], None, "text or a list of token ids"),
        ("a <mask>", None, "pass token ids"),
        ([16, MASK], None, "has token 16, but the model's ids are 0 to 15"),
        ([-2, MASK], None, "has token -2"),
        ([1, 2], None, "nothing to write. Put the token id 15"),
        ([1, END], 9, "nothing to write"),
        ([MASK, END, 3], None, "goes on after the end token 13"),
        ([1, MASK, 3], 2, "Raise max_new_tokens from 2"),
        ([MASK] * 32, None, "Shorten the template from 32 tokens to 31"),
    ],
)
def test_mistakes(template, limit, message):
    with pytest.raises(pardec.UsageError, match=message):
        denoiser(HASTY, ends=(END,)).generate([0], template=template, max_new_tokens=limit)


@pytest.mark.parametrize(
    ("kind", "spec", "message"), [("diffusion", "daedal", "daedal chooses"), ("set_block", "set_block", "baseline")]
)
def test_a_benchmark_refuses_before_it_runs(kind, spec, message):
    with pytest.raises(pardec.UsageError, match=message):
        pardec.benchmark(tiny_masked(kind), spec, [[1, 2]], template=[1, 23])
