"""Logit processors, against transformers and plain loops, under drafts that are accepted."""

import dataclasses
import inspect
import re
import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from commands import records, run
from fakes import Counter, Scripted, counting_model, next_logits, tiny_model

import pardec
from pardec.runtime.settings import Settings

EXAMPLE = Path(__file__).parents[1] / "examples" / "thinking_budget.py"
ThinkingBudget = runpy.run_path(str(EXAMPLE))["ThinkingBudget"]
PROMPT = [3, 9, 14, 1, 7]
NEW = 30


def plain_loop(process):
    text = list(PROMPT)
    for _ in range(NEW):
        text.append(int(process(text, next_logits(tiny_model(), text)[-1]).argmax()))
    return text


def assert_decodes(text, model=None, **settings):
    """Every draft token is right, so that each is verified with the ones before it in the processors' view."""
    oracle = Scripted(tuple(text), length=5, right=5)
    result = (model or tiny_model()).generate(PROMPT, oracle, max_new_tokens=NEW, **settings)
    assert (result.token_ids, result.passes) == (text[len(PROMPT) :], NEW // 6)
    assert result.token_ids != plain_loop(lambda _, logits: logits)[len(PROMPT) :]


def test_bans_a_least_length_and_the_repetition_penalty_are_those_of_transformers():
    first, _, end = plain_loop(lambda _, logits: logits)[len(PROMPT) :][:3]
    theirs = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.5),
            transformers.SuppressTokensLogitsProcessor([first, 2]),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), NEW, end),
        ]
    )
    text = plain_loop(lambda text, logits: theirs(torch.tensor([text]), torch.tensor(logits[None])))
    settings = {"repetition_penalty": 1.5, "banned_tokens": [first, 2], "min_new_tokens": NEW}
    assert_decodes(text, tiny_model().with_end_tokens([end]), **settings)


def test_presence_and_frequency_count_the_output_alone():
    def penalised(text, logits):
        counts = np.bincount(text[len(PROMPT) :], minlength=len(logits))
        return logits - 1.5 * (counts > 0) - 0.7 * counts

    assert_decodes(plain_loop(penalised), presence_penalty=1.5, frequency_penalty=0.7)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"min_new_tokens": 2}, [2, 3, 4]), ({"min_new_tokens": 3}, [2, 3, 0, 1, 2, 3, 4]), ({"ignore_eos": True}, None)],
)
def test_an_end_token_is_forbidden_for_as_long_as_asked(settings, expected):
    result = counting_model([4]).generate([1], Counter(), max_new_tokens=10, **settings)
    assert result.token_ids == (expected or [2, 3, 0, 1, 2, 3, 0, 1, 2, 3])


@pytest.mark.parametrize("verifier", ["exact", "top_k:64"])
@pytest.mark.parametrize(("prompt", "expected"), [([1], [2, 3, 4, 5, 6, 20, 21]), ([3, 9, 10], [11, 20, 21, 22])])
def test_the_example_closes_a_thought_within_an_accepted_draft(verifier, prompt, expected):
    processors = [ThinkingBudget(opening=3, closing=20, budget=3)]
    strategy = Counter(verifier=verifier)
    result = counting_model().generate(prompt, strategy, max_new_tokens=len(expected), processors=processors)
    assert (result.token_ids, result.passes) == (expected, 2)


@pytest.mark.parametrize("spec", ["speculative:lookup=true", "auto"])
def test_a_state_is_exact_under_a_draft_model(spec):
    assert pardec.check_strategy(spec, only=["processor_state"]).passed == ["processor_state"]


def test_the_command_takes_flags_and_a_plugins_processor(chat_folder, tmp_path):
    model = pardec.load(chat_folder)
    opening = model.generate("abab", "autoregressive", max_new_tokens=1).token_ids[0]
    flags = ["--plugin", EXAMPLE, f"--processors=thinking_budget:opening={opening},closing=40,budget=2"]
    flags += ["--banned_tokens=50,51", "--ignore_eos", "--max_new_tokens=8", "--output", tmp_path / "out.jsonl"]
    run("decode", "--model", chat_folder, "--prompt=abab", "--strategy=lookup", *flags)
    (record,) = records(tmp_path / "out.jsonl")
    assert (record["token_ids"][0], record["token_ids"][3], len(record["token_ids"])) == (opening, 40, 8)
    assert record["settings"]["banned_tokens"] == [50, 51]
    assert record["settings"]["processors"] == [f"thinking_budget:opening={opening},closing=40,budget=2"]


def test_new_floats_and_arrays_compile_nothing():
    traces = []

    @dataclasses.dataclass(frozen=True)
    class Bias(pardec.Processor):
        scale: float
        bias: np.ndarray

        def apply(self, state, logits, row, position):
            traces.append(None)
            return logits + self.scale * self.bias

    model = counting_model()
    for scale, token in ((20.0, 7), (30.0, 9)):
        before = len(traces)
        result = model.generate([1], "autoregressive", max_new_tokens=2, processors=[Bias(scale, np.eye(64)[token])])
        assert result.token_ids == [token, token]
    assert len(traces) == before > 0


def processor(**methods):
    return type("Mine", (pardec.Processor,), {"apply": lambda self, state, logits, *_: logits} | methods)()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"processors": [lambda logits: logits]}, "subclass of pardec.Processor"),
        ({"processors": processor()}, "must be a list"),
        ({"processors": ["thinking"]}, "Add the --plugin"),
        ({"processors": [processor(apply=lambda *_: jnp.zeros(3))]}, r"mine.apply's result must have shape \[64\]"),
        ({"processors": [processor(init=lambda *_: 0, advance=lambda *_: 0.5)]}, "mine.advance changed state"),
        ({"banned_tokens": [64]}, "ids are 0 to 63"),
        ({"banned_tokens": range(64)}, "every token"),
        ({"banned_tokens": "no"}, "must be a list"),
        ({"stop": 5}, "must be a list"),
        ({"min_new_tokens": 9}, "min_new_tokens .* at most 8"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(pardec.UsageError, match=message):
        counting_model().generate([1], "autoregressive", max_new_tokens=8, **settings)


@pytest.mark.parametrize("overrides", [(), [{"seed": 1}]])
def test_settings_may_be_iterators(overrides):
    def output(**settings):
        model = counting_model()
        return next(model.generate_many([[1]], "autoregressive", overrides=overrides, max_new_tokens=3, **settings))

    assert output(banned_tokens=map(int, "3")).token_ids == [2, 0, 1]
    assert output(stop=iter(["<3>"])).token_ids == [2, 3]
    assert output(processors=iter([processor(apply=lambda *given: -given[2])])).token_ids == [0, 0, 0]


def test_generate_describes_every_setting():
    listed = inspect.getdoc(pardec.LanguageModel.generate).partition("**settings:")[2].partition("Returns:")[0]
    assert set(re.findall(r"(?m)^    (\w+): ", listed)) == {field.name for field in dataclasses.fields(Settings)}
