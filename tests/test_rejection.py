"""The verifiers that keep the distribution, on distributions that do not depend on the context."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

import pardec
from pardec.runtime.settings import Settings
from pardec.text.batching import Request

P, Q = np.array([0.5, 0.3, 0.2]), np.array([0.2, 0.2, 0.6])
DRAWS = 40_000


def constant_model(probabilities, **options):
    def apply(logits, tokens, positions, mask):
        return jnp.broadcast_to(logits, (*tokens.shape, 3))

    return pardec.wrap(apply, jnp.log(probabilities), vocab_size=3, context=5, **options)


def sample(spec, draft=Q, **settings):
    """The first three tokens of each row, and how many draft tokens its first pass accepted."""
    model = constant_model(P, draft=constant_model(draft))
    requests = [Request(index, [0], 4) for index in range(DRAWS)]
    progress = model.begin(requests, DRAWS, model.strategy(spec), Settings(temperature=1.0, **settings)).finish()
    return progress.tokens[:, 1:4], (progress.counters.passes[:, 1:5] == 1).sum(1) - 1


def assert_follows(tokens, distribution):
    for outcome in itertools.product(range(3), repeat=3):
        probability = distribution[list(outcome)].prod()
        assert abs((tokens == outcome).all(1).mean() - probability) <= 4 * np.sqrt(probability / DRAWS), outcome
    np.testing.assert_allclose(
        [(tokens == token).mean(0) for token in range(3)], np.tile(distribution[:, None], 3), atol=0.01
    )


def spectr_rate():
    def one(divisor):
        return np.minimum(Q, P / divisor).sum()

    return 1 - (1 - one(brentq(lambda divisor: 1 - (1 - one(divisor)) ** 2 - divisor * one(divisor), 1, 2))) ** 2


# Token by token, a guess passes with the sum of min(p, q), 0.6. Without replacement, the first fails only as token 2;
# then the residual is (0.75, 0.25) against (0.5, 0.5). For a whole block, the second guess stands with the sum of
# min(q q, q p, p p) over pairs. Coupled noise agrees with the sum over i of 1 / sum over j of max(p_j/p_i, q_j/q_i).
@pytest.mark.parametrize(
    ("options", "accepted"),
    [
        ("verifier=rejection,depth=2", 0.6 + 0.6**2),
        ("verifier=rejection,depth=1,branches=2", 0.6 + 0.4 * 0.75),
        pytest.param("verifier=rejection,depth=2,branches=3,beam=3", 2, marks=pytest.mark.full),
        ("verifier=spectr,depth=1", spectr_rate()),
        ("verifier=block,depth=2", 0.6 + np.minimum(np.outer(Q, Q), np.outer(np.minimum(P, Q), P)).sum()),
        ("depth=1,branches=1", (1 / np.maximum(P / P[:, None], Q / Q[:, None]).sum(1)).sum()),
    ],
)
def test_frequencies_and_acceptance(options, accepted):
    tokens, counts = sample(f"speculative:min_score=0,{options}")
    assert_follows(tokens, P)
    assert counts.mean() == pytest.approx(accepted, abs=0.015)


class Zeros(pardec.Drafter):
    def propose(self, state, row):
        return pardec.Tree.branches([[0, 0], [2, 0]])


@pytest.mark.parametrize(
    ("strategy", "accepted"),
    [
        ("draft_chain:depth=2,verifier=rejection", 0.6 + 0.6**2),
        ("draft_chain:depth=2,verifier=block", 0.6 + np.minimum(np.outer(Q, Q), np.outer(np.minimum(P, Q), P)).sum()),
        # A deterministic draft token is accepted with its probability under the target, whatever the rule.
        *((Zeros(verifier=name), (0.5 + 0.2) * 1.5) for name in ("rejection", "spectr", "block")),
        ("draft_chain+lookup:depth=2,min_score=0,verifier=rejection", None),
    ],
)
def test_any_drafter_keeps_the_distribution(strategy, accepted):
    tokens, counts = sample(strategy)
    assert_follows(tokens, P)
    assert counts.mean() == pytest.approx(accepted, abs=0.015) if accepted else counts.mean() > 0.25


@pytest.mark.parametrize("verifier", ["rejection", "spectr", "block"])
def test_filters_and_a_draft_that_stops_when_unsure(verifier):
    tokens, _ = sample(f"speculative:verifier={verifier},depth=3,min_score=0.68", np.array([0.3, 0.6, 0.1]), top_k=2)
    assert_follows(tokens, np.array([0.625, 0.375, 0]))


@pytest.mark.full
@pytest.mark.parametrize(("draft", "accepted"), [(P, 3), (np.array([0.0, 0.0, 1.0]), 0.2 + 0.2**2 + 0.2**3)])
@pytest.mark.parametrize("verifier", ["rejection", "block"])
def test_an_equal_draft_and_a_certain_one(verifier, draft, accepted):
    tokens, counts = sample(f"speculative:verifier={verifier},depth=3,min_score=0", draft)
    assert_follows(tokens, P)
    assert counts.mean() == pytest.approx(accepted, abs=0.015)
