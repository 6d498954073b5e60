"""One suite over every registered strategy."""

import jax
import numpy as np
import pytest
from fakes import plain_greedy, tiny_model

from pardec.strategies.registry import STRATEGIES

SPECS = [*STRATEGIES, "lookup+recycling", "jacobi+lookahead+lookup:nodes=12", "jacobi:form=block", "jacobi:form=hybrid"]
PROMPTS = [np.random.default_rng(size).integers(0, 24, size).tolist() for size in (1, 5, 17, 40, 2, 9)]
SAMPLED = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.2, "seed": 3}


def outcomes(spec, batch_size, **settings):
    results = tiny_model().generate_many(PROMPTS, spec, batch_size=batch_size, max_new_tokens=64, **settings)
    return [(result.token_ids, result.passes) for result in results]


@pytest.mark.parametrize("spec", SPECS)
def test_greedy(spec):
    alone = outcomes(spec, 1)
    assert [tokens for tokens, _ in alone] == [plain_greedy(tiny_model(), prompt, 64) for prompt in PROMPTS]
    assert (sum(passes for _, passes in alone) < 64 * len(PROMPTS)) == (spec != "autoregressive")
    assert outcomes(spec, 4) == alone

    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    assert outcomes(spec, 1, seed=7) == alone
    assert not [event for event in compiled if "compile" in event]


@pytest.mark.parametrize("spec", SPECS)
def test_sampled(spec):
    assert [row[0] for row in outcomes(spec, 4, **SAMPLED)] == [
        row[0] for row in outcomes("autoregressive", 1, **SAMPLED)
    ]
