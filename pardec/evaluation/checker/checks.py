"""The checks. Each returns what it saw, or raises `Failed` with the smallest case that it found."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from pardec.core.strategy import Strategy
from pardec.evaluation.checker import frequencies
from pardec.evaluation.checker.cases import BASELINE, Case, Difference, Failed, Skipped, cases_of, smallest
from pardec.evaluation.checker.kept_logits import kept_logits
from pardec.evaluation.checker.subjects import Subject, Subjects
from pardec.runtime.results import Generation
from pardec.strategies.autoregressive import Autoregressive

BATCH_SIZE = 4
LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"  # comes before the persistent cache is asked
CHECKSUM_PENALTY = 100.0


def _require_baseline(strategy: Strategy, cases: Iterable[Case]) -> str:
    def compare(case: Case) -> Difference | None:
        expected = case.decode(BASELINE).token_ids
        actual = case.decode(strategy).token_ids
        return None if expected == actual else Difference(case, expected, actual)

    count = 0
    for case in cases:
        if difference := compare(case):
            raise Failed(smallest(difference, compare))
        count += 1
    return f"{count} outputs equal those of autoregressive"


def greedy_tokens(strategy: Strategy, subjects: Subjects) -> str:
    """Greedy outputs, with and without a repetition penalty, equal the baseline's."""
    if strategy.guarantee == "lossy":
        raise Skipped("a lossy strategy does not promise them")
    plain = list(cases_of(subjects, [None]))
    return _require_baseline(strategy, [*plain, *(case.but(repetition_penalty=1.3) for case in plain)])


def sampled_tokens(strategy: Strategy, subjects: Subjects) -> str:
    """Sampled outputs, with every filter on, equal the baseline's for the same seed."""
    if strategy.guarantee != "exact":
        raise Skipped("only an exact strategy promises them")
    return _require_baseline(strategy, cases_of(subjects, [1, 2]))


def sampled_frequencies(strategy: Strategy, subjects: Subjects) -> str:
    """Single tokens and neighbouring pairs come up as often as the model's distribution says."""
    if strategy.guarantee != "distribution":
        raise Skipped(f"they are tested only for the guarantee distribution, and this is {strategy.guarantee}")
    for subject in subjects:
        prompt = max(subject.prompts, key=len)
        sampling: dict[str, Any] = {"temperature": subject.temperature, "top_k": frequencies.TOP_K, "seed": 0}
        # One token more, since nothing is drafted for the last position.
        sizes: dict[str, Any] = {"max_new_tokens": frequencies.LENGTH + 1, "batch_size": 16}
        rows = subject.decode(strategy, [prompt] * subject.draws, **sampling, **sizes)
        outputs = [tuple(row.token_ids) for row in rows]
        if found := frequencies.first_deviation(frequencies.exact_distribution(subject, prompt), outputs):
            raise Failed(
                f"{Case(subject, prompt, sampling)}\n"
                f"{'single' if len(found.positions) == 1 else 'joint'} frequencies at output positions "
                f"{list(found.positions)} are off (p = {found.p_value:.1g}): tokens {list(found.tokens)} have "
                f"probability {found.expected:.3g}, but came up in {found.observed * subject.draws:.0f} of "
                f"{subject.draws} draws"
            )
    # At their extremes the other filters leave one token, which only the penalty can change.
    sampled = list(cases_of(subjects, [1]))
    _require_baseline(strategy, [case.but(**only) for only in ({"top_p": 1e-6}, {"min_p": 1.0}) for case in sampled])
    draws = sum(subject.draws for subject in subjects)
    return f"single and joint frequencies of {draws} draws fit the model's distribution"


def processor_state(strategy: Strategy, subjects: Subjects) -> str:
    """Under a logit processor with a state, outputs equal the baseline's wherever the guarantee promises them."""
    if strategy.guarantee == "lossy":
        raise Skipped("a lossy strategy does not promise the baseline's tokens")
    cases = list(cases_of(subjects, [None, 1]))
    if strategy.guarantee == "distribution":  # which is the baseline's token where only one is left
        cases = [case.but(min_p=1.0) if case.options else case for case in cases]
    return _require_baseline(strategy, [case.but(checksum_penalty=CHECKSUM_PENALTY) for case in cases])


def _require_same(case: Case, expected: Generation, actual: Generation, circumstance: str) -> None:
    if expected.token_ids != actual.token_ids:
        raise Failed(f"{circumstance}, the output changes\n{Difference(case, expected.token_ids, actual.token_ids)}")
    if expected.passes != actual.passes and expected.plan == actual.plan:  # a plan follows the batch size
        raise Failed(
            f"{circumstance}, the same output takes {actual.passes} passes instead of {expected.passes}\n{case}"
        )


def _skip_if_lasting(strategy: Strategy, subject: Subject) -> None:
    subject.decode(strategy, subject.prompts[:1], max_new_tokens=1)
    if strategy in subject.model.engine.legacies:
        raise Skipped("it was asked to learn from earlier prompts")


def rows_independent(strategy: Strategy, subjects: Subjects) -> str:
    """Each row of a batch has the tokens and passes that it has alone."""
    _skip_if_lasting(strategy, subjects[0])
    for subject in subjects:
        prompts = [*subject.prompts, *subject.prompts][: max(len(subject.prompts), BATCH_SIZE + 1)]
        sampling = subject.sampling(1)
        opening = subject.decode(strategy, prompts[:1], **sampling)[0].token_ids[:3]
        for options in ({}, {**sampling, "end_token": opening[-1]}):  # so that rows end at different times
            together = subject.decode(strategy, prompts, batch_size=BATCH_SIZE, **options)
            for index, prompt in sorted(enumerate(prompts), key=lambda row: len(row[1])):
                case = Case(subject, prompt, {**options, "index": index})
                _require_same(case, case.decode(strategy), together[index], f"in a batch of {BATCH_SIZE}")
    return f"tokens and passes in a batch of {BATCH_SIZE} equal those of each row alone"


def _cut_everywhere(strategy: Strategy, subjects: Subjects, cut: Callable[[list[int], int], dict[str, int]]) -> str:
    """Ends an output at each of its tokens in turn. `cut` gives the option that does so, or none."""
    slots = set()
    for subject in subjects:
        for prompt in subject.prompts[: 1 if subject.model.vocab_size > 100 else 3]:
            whole = subject.decode(strategy, [prompt])[0]
            for position, passes in enumerate(whole.token_passes[:24]):
                if options := cut(whole.token_ids, position):
                    slot = position - whole.token_passes.index(passes)
                    slots.add(slot)
                    _require_cut(strategy, Case(subject, prompt, options), whole.token_ids, position, slot)
    return f"outputs end rightly in slots 0 to {max(slots)} of a pass"


def _require_cut(strategy: Strategy, case: Case, whole: list[int], position: int, slot: int) -> None:
    """Requires that the case's end token or limit ends the output `whole` at `position`, and that it is counted so."""
    result = case.decode(strategy)
    actual = result.token_ids
    end = case.options.get("end_token")
    expected = whole[: position + 1]
    reason = "length" if end is None else "stop"
    if strategy.guarantee == "lossy":  # its tokens may depend on the limit; where it ends may not
        limit = case.options.get("max_new_tokens", case.subject.new_tokens)
        reason = "length"
        if end is not None and end in actual:
            limit = actual.index(end) + 1
            reason = "stop"
        expected = (actual + whole[len(actual) :])[:limit]
    if actual != expected:
        raise Failed(f"in slot {slot} of a pass\n{Difference(case, expected, actual)}")
    if (result.finish_reason, result.decode_tokens) != (reason, len(expected)):
        raise Failed(
            f"with {case.options}: {result.decode_tokens} tokens counted, finish_reason={result.finish_reason}"
        )


def stop_tokens(strategy: Strategy, subjects: Subjects) -> str:
    """An end token ends the output, in whichever slot of a pass it comes."""
    return _cut_everywhere(strategy, subjects, lambda ids, i: {"end_token": ids[i]} if ids[i] not in ids[:i] else {})


def token_limits(strategy: Strategy, subjects: Subjects) -> str:
    """The limit ends the output, in whichever slot of a pass it falls."""
    return _cut_everywhere(strategy, subjects, lambda _, position: {"max_new_tokens": position + 1})


def no_carried_state(strategy: Strategy, subjects: Subjects) -> str:
    """A prompt takes the same passes when it comes again."""
    _skip_if_lasting(strategy, subjects[0])
    # Reversed prompts, which no other check has shown to the strategy.
    cases = [Case(subject, prompt[::-1], {}) for subject in subjects for prompt in subject.prompts[:4]]
    first = [case.decode(strategy) for case in cases]
    for case, expected in reversed(list(zip(cases, first, strict=True))):
        _require_same(case, expected, case.decode(strategy), "when a prompt comes again")
    return "a prompt takes the same passes when it comes again, after others"


@functools.cache
def _events() -> collections.Counter[str]:
    """Counts JAX's events from the first call on. The listener stays, since an older JAX cannot remove one."""
    counts = collections.Counter[str]()
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: counts.update([event]))
    return counts


def no_recompilation(strategy: Strategy, subjects: Subjects) -> str:
    """New prompts, seeds, temperatures and limits compile nothing."""
    subject = subjects[-1]
    subject.decode(strategy, subject.prompts[:1], **subject.sampling(1), max_new_tokens=2)
    before = _events()[LOWERING]
    for seed, prompt in enumerate(subject.prompts, 10):
        options = {**subject.sampling(seed), "temperature": seed / 20, "max_new_tokens": seed - 8}
        subject.decode(strategy, [prompt], **options)
    if programs := _events()[LOWERING] - before:
        raise Failed(
            f"{len(subject.prompts)} new prompts and seeds compiled {programs} programs\n"
            "A strategy's hash must not change, and it must not call jitted functions from the host."
        )
    return "new prompts, seeds, temperatures and limits compile nothing"


def no_masks_left(strategy: Strategy, subjects: Subjects) -> str:
    """A strategy that unmasks gives the length asked for, without a mask token."""
    if not subjects[0].is_unmasked_by(strategy):
        raise Skipped("only a strategy that unmasks could leave one")
    cases = list(cases_of(subjects, [None, 1]))
    for case in cases:
        tokens = case.decode(strategy).token_ids
        wanted = case.subject.new_tokens
        if len(tokens) != wanted or case.subject.model.masking.token in tokens:
            raise Failed(
                f"on {case.subject.name}, whose mask is {case.subject.model.masking.token}, with {dict(case.options)}\n"
                f"prompt {case.prompt}\n{wanted} tokens were asked for, and these {len(tokens)} came: {tokens}"
            )
    return f"{len(cases)} outputs have the length asked for, and no mask"


def drafts_accepted(strategy: Strategy, subjects: Subjects) -> str:
    """Some pass gives more than one token."""
    if type(strategy) is Autoregressive:
        raise Skipped("the baseline drafts nothing")
    if subjects[0].is_unmasked_by(strategy):
        raise Skipped("how much a pass unmasks is the policy's choice")
    rates = {}
    drafted = 0
    for subject in subjects:
        results = [case.decode(strategy) for case in cases_of([subject], [None, 1])]
        passes = sum(result.passes for result in results)
        rates[subject.name] = sum(result.decode_tokens for result in results) / max(passes, 1)
        drafted += sum(result.positions for result in results) - passes
    summary = ", ".join(f"{rate:.2f} tokens per pass on {name}" for name, rate in rates.items())
    if results[0].plan and not drafted:
        raise Skipped(f"it chose {results[0].plan}")
    if max(rates.values()) <= 1:
        cause = (
            "Are the draft tokens off by one position?"
            if drafted
            else "Is any node valid, with a token of the vocabulary?"
        )
        raise Failed(f"{drafted} draft tokens were verified and nothing was gained: {summary}\n{cause}")
    return summary


# Carried state goes first: the other checks would teach a drafter that remembers.
CHECKS: tuple[Callable[[Strategy, Subjects], str], ...] = (
    no_carried_state,
    greedy_tokens,
    sampled_tokens,
    sampled_frequencies,
    processor_state,
    kept_logits,
    rows_independent,
    stop_tokens,
    token_limits,
    no_masks_left,
    no_recompilation,
    drafts_accepted,
)
