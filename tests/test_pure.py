"""`pardec.generate`: the host's tokens, from inside the caller's own program."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fakes import tiny_model
from test_wrap import COUNTING, EXAMPLES, SIZES, by_table

import pardec
from pardec.evaluation.checker.subjects import tiny_subjects
from pardec.kernels import choose_kernels
from pardec.models.tiny import tiny_transformer

TOKENS = np.array([[3, 9, 14, 1, 7], [2, 99, -5, 0, 0], [5, 6, 7, 0, 0]])  # padded with anything
LENGTHS = np.array([5, 1, 3])
PROMPTS = [row[:length].tolist() for row, length in zip(TOKENS, LENGTHS, strict=True)]


def rows(out):
    return [row[:length].tolist() for row, length in zip(out.tokens, out.lengths, strict=True)]


def counting(**options):
    return pardec.wrap(by_table, COUNTING, **SIZES, **options)


counting_model = counting()


def test_it_gives_what_the_host_gives():
    model = tiny_model().with_end_tokens([11])
    settings = {"temperature": 0.7, "top_k": 6, "logprobs": True, "repetition_penalty": 1.1}
    expected = list(model.generate_many(PROMPTS, "lookup", batch_size=3, max_new_tokens=40, seed=4, **settings))
    out = jax.jit(lambda *traced: pardec.generate(model, *traced[:3], "lookup", 40, traced[3], **settings))(
        model.params, TOKENS, LENGTHS, jax.random.PRNGKey(4)
    )
    assert rows(out) == [each.token_ids for each in expected] and len(set(out.lengths.tolist())) > 1
    assert out.passes.tolist() == [each.passes for each in expected] and out.finished.all()
    assert ((out.tokens == -1).sum(1) == 40 - out.lengths).all()
    np.testing.assert_allclose(out.logprobs.sum(1), [sum(each.logprobs) for each in expected], rtol=1e-5)


def test_new_parameters_prompts_keys_and_temperatures_compile_nothing():
    traces = []

    def apply(*arguments):
        traces.append(None)
        return by_table(*arguments)

    model = pardec.wrap(apply, COUNTING, **SIZES)
    pardec.generate(model, COUNTING, TOKENS, LENGTHS, temperature=1.0, key=jax.random.key(0))
    before = len(traces)
    out = pardec.generate(model, COUNTING.T, TOKENS[::-1], LENGTHS[::-1], temperature=0.01, key=jax.random.key(1))
    assert rows(out)[0] == [(6 - step) % 32 for step in range(16)] and len(traces) == before


def test_a_quantized_copy_follows_the_parameters_in_any_format():
    model = tiny_model()
    params = tiny_transformer(choose_kernels(), counting=True).plain_params()
    chain = "self_speculative:bits=8,branches=1,depth=3,nodes=4,min_score=0"
    out = jax.jit(lambda params: pardec.generate(model, params, TOKENS, LENGTHS, chain))(params)
    assert rows(out)[1] == list(range(3, 19)) and out.passes.tolist() == [4] * 3


def test_a_draft_takes_its_own_parameters():
    model = counting(draft=counting())
    passes = jax.jit(
        lambda draft: (
            pardec.generate(model, COUNTING, TOKENS, LENGTHS, "draft_chain:depth=3", draft_params=draft).passes
        )
    )
    assert (passes(COUNTING).tolist(), passes(COUNTING.T).tolist()) == ([4] * 3, [16] * 3)


def test_auto_plans_outside_the_trace():
    model = counting()
    strategy = pardec.Auto(min_megabytes=0, min_speed_up=0)
    out = jax.jit(lambda params: pardec.generate(model, params, TOKENS, LENGTHS, strategy))(COUNTING)
    assert rows(out)[1] == list(range(3, 19)) and model.engine.measured


def test_it_unmasks_too():
    model = tiny_subjects((), pardec.Masking("diffusion", 23))[1].model
    out = pardec.generate(model, model.params, TOKENS, LENGTHS, "diffusion:block=8")
    expected = model.generate_many(PROMPTS, "diffusion:block=8", batch_size=3, max_new_tokens=16)
    assert rows(out) == [each.token_ids for each in expected]


def test_a_loss_may_roll_out():
    model = counting()

    def loss(params):
        return params[0, pardec.generate(model, params, [[0]], [1], max_new_tokens=3).tokens[0]].sum()

    assert np.flatnonzero(jax.jit(jax.grad(loss))(COUNTING)).tolist() == [1, 2, 3]


def test_a_traced_prompt_that_is_not_valid_gets_no_tokens():
    out = jax.jit(lambda lengths: pardec.generate(counting_model, COUNTING, TOKENS, lengths))(np.array([5, 2, 0]))
    assert out.finished.tolist() == [True, False, False] and out.lengths.tolist() == [16, 0, 0]


def test_a_faulty_strategy_raises_where_it_can():
    class Orphan(pardec.Drafter):
        def propose(self, state, row):
            return pardec.Tree.chain([1, 2])._replace(parents=jnp.array([0, 2, 0]))

    with pytest.raises(pardec.UsageError, match="gave node 1 the parent 2"):
        pardec.generate(counting_model, COUNTING, TOKENS, LENGTHS, Orphan())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": by_table}, "pardec.wrap returns"),
        ({"params": {"params": COUNTING}}, "keys and shapes of model.params"),
        ({"params": COUNTING[:, :5]}, r"params is \[32, 5\], and in the model it is \[32, 32\]"),
        ({"tokens": TOKENS[0]}, r"shape \[B, P\]"),
        ({"tokens": [[1, 2], [3], [4]]}, "differ in length"),
        ({"tokens": TOKENS / 2}, "must hold integers"),
        ({"lengths": [5, 2, 3]}, "at most 31, not 99"),
        ({"lengths": [6, 1, 3]}, "at most 5"),
        ({"max_new_tokens": 124}, "context of 128"),
        ({"key": 3}, "one key"),
        ({"key": jax.random.key(0), "seed": 1}, "Leave out one"),
        ({"stop": "x"}, "has no stop"),
        ({"temprature": 1}, "Did you mean temperature"),
        ({"draft_params": COUNTING}, "no draft model"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises(pardec.UsageError, match=message):
        pardec.generate(**{"model": counting_model, "params": COUNTING, "tokens": TOKENS, "lengths": LENGTHS} | changes)


def test_the_example_learns_from_its_rollouts():
    done = subprocess.run([sys.executable, EXAMPLES / "rollouts.py"], capture_output=True, text=True)
    rewards = [float(line.split()[3].rstrip(",")) for line in done.stdout.splitlines()]
    assert rewards[0] < 0.2 and rewards[-1] > 0.8, done


def test_on_meshes():
    script = Path(__file__).with_name("pure_on_meshes.py")
    done = subprocess.run(
        [sys.executable, script], env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, capture_output=True, text=True
    )
    assert done.stdout.split() == ["Auto", "Explicit", "loaded"], done.stderr
