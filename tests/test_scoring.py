"""Log-probabilities of given tokens, against transformers and a known distribution."""

import numpy as np
import pytest
import torch
from commands import records, run
from denoisers import N, denoiser, shuffling
from fakes import counting_model
from transformers import AutoModelForCausalLM

import pardec


def test_scores_are_those_of_transformers(chat_folder, tmp_path):
    flags = ["--prompt=abc", "--raw", "--max_new_tokens=5", "--prompt_logprobs", "--top_logprobs=3"]
    run("decode", "--model", chat_folder, "--strategy=autoregressive", *flags, "--output", tmp_path / "out.jsonl")
    (record,) = records(tmp_path / "out.jsonl")
    prompt, output = record["prompt_token_ids"], record["token_ids"]
    text = torch.tensor(prompt + output)
    logits = AutoModelForCausalLM.from_pretrained(chat_folder, dtype=torch.float64)(text[None]).logits[0, :-1]
    logprobs = logits.log_softmax(-1).detach()
    expected = logprobs[range(len(logprobs)), text[1:]].tolist()
    assert record["prompt_logprobs"] == [None, *(pytest.approx(x, abs=1e-4) for x in expected[: len(prompt) - 1])]
    for top, row in zip(record["prompt_top_logprobs"][1:] + record["top_logprobs"], logprobs, strict=True):
        assert list(map(int, top)) == row.topk(3).indices.tolist()
        assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)

    model = pardec.load(chat_folder)
    score = model.score("abc", output, raw=True)
    assert (score.is_greedy, score.total) == (True, pytest.approx(sum(expected[-len(output) :]), abs=1e-4))
    assert not model.score(prompt, [(output[0] + 1) % model.vocab_size]).is_greedy
    for completion, message in (([10**6], "token ids from 0"), ([1] * model.context, "Shorten it")):
        with pytest.raises(pardec.UsageError, match=message):
            model.score(prompt, completion)


@pytest.mark.parametrize("kind", ["diffusion", "block_diffusion"])
def test_a_masked_model_scores_by_the_chain_rule(kind):
    items = list(range(1, N + 1))
    score = denoiser(shuffling, kind, ends=(items[-1],)).score(items, items[::-1])
    assert np.exp(score.logprobs) == pytest.approx(1 / np.arange(N, 0, -1), abs=1e-4)


def test_a_completion_may_be_an_iterator():
    assert counting_model().score([1], iter([2, 3])).token_ids == [2, 3]
