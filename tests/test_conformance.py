"""The checker passes every registered strategy, and catches planted faults by name."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run

import pardec
from pardec import match_samples
from pardec.evaluation.checker.report import CHECK_NAMES
from pardec.evaluation.checker.subjects import tiny_subjects
from pardec.runtime.registry import BUILT_IN, parse_strategy

SPECS = [*sorted(BUILT_IN), "lookup+recycling", "jacobi+lookahead+lookup:nodes=12,min_score=0", "hydra+eagle+lookup"]
SPECS += ["jacobi:form=hybrid", "jacobi:recycled=2", "blockwise:accept_top=2", "medusa:accept=typical"]
SPECS += ["diffusion:cache=dual,block=4,cut_at_end=true", "diffusion:cache=block_causal", "diffusion:policy=learned"]
SPECS += ["diffusion:cache=prefix,policy=maskgit,block=0", "daedal:initial=4", "set_block:verified=true"]
SPECS += [f"speculative:verifier={verifier}" for verifier in ("rejection,branches=2,beam=2", "block", "spectr")]
SPECS += ["speculative:lookup=true,bits=8", "self_speculative:method=skip,window=8", "self_speculative:method=exit"]
SPECS += ["speculative+lookup", "draft_chain:verifier=rejection", "lookup+recycling:verifier=typical"]
ALWAYS_WHOLE = ("lookup+recycling",)
QUICK = ["greedy_tokens", "stop_tokens", "token_limits", "no_carried_state", "no_masks_left"]
UNMASKING = ("diffusion", "daedal", "lrd", "apd", "set_block")
frozen = dataclasses.dataclass(frozen=True)


def rightly_skipped(spec):
    strategy = parse_strategy(spec)
    unmasks = strategy.name in UNMASKING and "verified=true" not in spec
    by_guarantee = {
        "exact": {"sampled_frequencies"},
        "distribution": {"sampled_tokens"},
        "lossy": {"greedy_tokens", "sampled_tokens", "sampled_frequencies", "processor_state"},
    }
    by_kind = {"kept_logits", "drafts_accepted"} if unmasks else {"no_masks_left"}
    return by_guarantee[strategy.guarantee] | by_kind | ({"drafts_accepted"} if spec == "autoregressive" else set())


def assert_conforms(spec, only=CHECK_NAMES, **options):
    """A check that should apply and is skipped fails the test."""
    report = pardec.check_strategy(spec, only=only, **options)
    assert set(report.passed) == set(only) - rightly_skipped(spec) != set(), report
    assert report, report


@pytest.mark.parametrize("spec", [s if s in ALWAYS_WHOLE else pytest.param(s, marks=pytest.mark.full) for s in SPECS])
def test_registered_strategies_conform(spec):
    assert_conforms(spec)


@pytest.mark.parametrize("spec", sorted(BUILT_IN))
def test_registered_strategies_conform_when_greedy(spec):
    assert_conforms(spec, QUICK)


def test_verified_blocks_are_exact_when_sampled():
    assert_conforms("set_block:verified=true", ["sampled_tokens"])


def test_plain_xla_conforms():
    assert_conforms("lookahead", ["greedy_tokens", "rows_independent"], kernels="xla")


def test_a_lossy_strategy_is_tested_and_the_summary_counts_what_is_not():
    report = pardec.check_strategy(
        "lookahead:verifier=top_k:3", only=["greedy_tokens", "sampled_tokens", "kept_logits"]
    )
    assert (report.passed, report.summary()) == (["kept_logits"], "1 ok, 0 failed, 2 skipped"), report
    assert int(re.search(r"(\d+) of them after a draft token", report.results[-1].detail)[1]) > 100


@frozen
class BiasedVerifier(pardec.Lookup):
    """Lets a drafted token through when it is nearly the best."""

    def verify(self, tree, logits, row):
        return match_samples(tree, logits.at[tree.parents[1:], tree.tokens[1:]].add(1.0 * tree.valid[1:]), row)


class Tampered:
    def __init__(self, model, tamper):
        self.model, self.tamper, self.logits = model, tamper, model.logits

    def __call__(self, tokens, positions, mask, cache):
        return self.model(tokens, *self.tamper(positions, mask), cache)


@frozen
class LeakingMask(pardec.Lookahead):
    """Branches see each other."""

    def step(self, state, rows, model, cache):
        causal = Tampered(model, lambda at, mask: (at, jnp.tril(mask.any(2)[:, None] & mask.any(2)[..., None])))
        return super().step(state, rows, causal, cache)


@frozen
class WrongPosition(pardec.Lookahead):
    """Numbers the nodes by slot, and not by depth."""

    def step(self, state, rows, model, cache):
        by_slot = Tampered(model, lambda at, mask: (at[:, :1] + jnp.arange(at.shape[1]), mask))
        return super().step(state, rows, by_slot, cache)


@frozen
class OverrunsTheEnd(pardec.Lookup):
    """Loses an end token in the middle of an accepted draft."""

    def step(self, state, rows, model, cache):
        step = super().step(state, rows, model, cache)
        inside = jnp.arange(self.nodes) < step.counts[:, None] - 1
        ends = (step.tokens[..., None] == rows.end_tokens[:, None]).any(-1)
        return step._replace(tokens=jnp.where(ends & inside, (step.tokens + 1) % rows.vocab_size, step.tokens))


@frozen
class StumblesAtTheLimit(pardec.Lookup):
    """Repeats the root when a pass ends exactly at the limit."""

    def verify(self, tree, logits, row):
        node, token = match_samples(tree, logits, row)
        return pardec.Verdict(node, jnp.where((node > 1) & (row.length + node + 1 == row.limit), row.root, token))


@frozen
class SharesOneCursor(pardec.Lookup):
    """Moves all rows on by the least that any of them accepted."""

    def step(self, state, rows, model, cache):
        step = super().step(state, rows, model, cache)
        least = jnp.full_like(step.counts, jnp.where(rows.done, 99, step.counts).min())
        return step._replace(counts=least, cache=step.cache.truncate(cache.length + least))


MEMORY = {}


@frozen
class Remembers(pardec.Drafter):
    """Keeps a table on the host from one prompt to the next."""

    def propose(self, state, row):
        def recall(last_three):
            before, previous, root = last_three.tolist()
            MEMORY[before, previous] = root
            return np.array([MEMORY.get((previous, root), -1)], np.int32)

        guess = jax.ShapeDtypeStruct((1,), jnp.int32)
        return pardec.Tree.chain(
            jax.pure_callback(recall, guess, row.at(row.length + jnp.arange(-3, 0)), vmap_method="sequential")
        )


@frozen
class Recompiles(pardec.Autoregressive):
    """Is another strategy for every prompt."""

    number: int = 0

    def planned(self, machine, numbers=itertools.count()):  # noqa: B008
        return Recompiles(next(numbers))


@frozen
class NeverRight(pardec.Drafter):
    def propose(self, state, row):
        return pardec.Tree.chain(jnp.array([row.vocab_size]))


@frozen
class ClaimsTooMuch(pardec.Lookup):
    """Samples rightly but with other noise, and calls that exact."""

    def verify(self, tree, logits, row):
        return match_samples(tree, logits, dataclasses.replace(row, key=jax.random.fold_in(row.key, 10**6)))


@frozen
class BiasedSampler(BiasedVerifier):
    guarantee = "distribution"


@frozen
class IgnoresThePenalty(pardec.Autoregressive):
    def verify(self, tree, logits, row):
        sampler = dataclasses.replace(row.sampler, processors=())
        return match_samples(tree, logits, dataclasses.replace(row, sampler=sampler, processor_states=()))


@frozen
class IgnoresTopP(pardec.Autoregressive):
    guarantee = "distribution"

    def verify(self, tree, logits, row):
        sampler = dataclasses.replace(row.sampler, top_p=None)
        return match_samples(tree, logits, dataclasses.replace(row, sampler=sampler))


@frozen
class FreezesTheProcessors(pardec.Lookup):
    """Samples the bonus token with the processors' state from before the step."""

    def verify(self, tree, logits, row):
        node, _ = match_samples(tree, logits, row)
        after = row.append(tree.paths()[node], tree.depths()[node])
        stale = dataclasses.replace(after, processor_states=row.processor_states)
        return pardec.Verdict(node, stale.sample(logits[node], after.length))


@frozen
class CommitsTheFirstNodes(pardec.Lookahead):
    """Caches as many nodes as were accepted, but not those."""

    def step(self, state, rows, model, cache):
        passed = []

        def remembering(*arguments):
            passed.append(model(*arguments))
            return passed[-1]

        remembering.logits = model.logits
        step = super().step(state, rows, remembering, cache)
        return step._replace(cache=passed[0][1].commit(jnp.arange(step.tokens.shape[1]) < step.counts[:, None]))


@frozen
class AcceptsAnything(pardec.Lookup):
    def verify(self, tree, logits, row):
        return pardec.Verdict(self.nodes - 1, row.root)


@frozen
class ReusesNoise(pardec.Autoregressive):
    """Its first token is drawn rightly."""

    guarantee = "distribution"

    def verify(self, tree, logits, row):
        # The noise goes by rank, so that it ties each draw to the one before.
        best, tokens = jax.lax.top_k(logits[0], len(logits[0]))
        return pardec.Verdict(0, tokens[row.sample(best, row.prompt_length)])


@frozen
class LeavesAMask(pardec.Diffusion):
    def unmask(self, canvas, row, window):
        tokens = jnp.where(window.confidence < 0.5, row.masking.token, window.tokens)
        return super().unmask(canvas, row, dataclasses.replace(window, tokens=tokens))


@pytest.mark.parametrize(
    ("planted", "name", "words"),
    [
        (BiasedVerifier, "greedy_tokens", r"expected token \d+, got token \d+\nlogit margin \+0\."),
        (LeakingMask, "greedy_tokens", "first difference at output position"),
        (WrongPosition, "greedy_tokens", "first difference at output position"),
        (OverrunsTheEnd, "stop_tokens", "in slot 0 of a pass.*end_token=4"),
        (StumblesAtTheLimit, "token_limits", "in slot 2 of a pass.*max_new_tokens=3"),
        (SharesOneCursor, "rows_independent", "in a batch of 4, the same output takes"),
        (Remembers, "no_carried_state", "comes again"),
        (Recompiles, "no_recompilation", r"compiled \d+ programs"),
        (NeverRight, "drafts_accepted", "0 draft tokens were verified"),
        (ClaimsTooMuch, "sampled_tokens", "seed=1"),
        (BiasedSampler, "sampled_frequencies", "single frequencies"),
        (IgnoresThePenalty, "greedy_tokens", "repetition_penalty=1.3"),
        (FreezesTheProcessors, "processor_state", "checksum_penalty=100"),
        (IgnoresTopP, "sampled_frequencies", "top_p=1e-06"),
        (AcceptsAnything, "greedy_tokens", "accepts_anything.verify accepted node 7, which the target did not run"),
        (LeavesAMask, "no_masks_left", "whose mask is 23"),
        (ReusesNoise, "sampled_frequencies", "frequencies at output positions"),
    ],
)
def test_planted_faults_are_caught(planted, name, words):
    report = pardec.check_strategy(planted(), only=[name])
    assert report.failed == [name]
    assert re.search(words, report.results[0].detail, re.DOTALL), report


@pytest.mark.parametrize(
    ("planted", "cause"),
    [(LeakingMask, "wrong mask"), (WrongPosition, "wrong position"), (CommitsTheFirstNodes, "wrong cache commit")],
)
def test_a_lossy_strategys_fault_is_named(planted, cause):
    report = pardec.check_strategy(planted(verifier="top_k:3"), only=["kept_logits"])
    assert report.failed == ["kept_logits"] and report.results[0].detail.startswith(f"{cause}:"), report


def test_faults_at_the_end_need_their_own_check():
    others = ["greedy_tokens", "token_limits"]
    assert pardec.check_strategy(OverrunsTheEnd(), only=others).passed == others


def test_right_single_frequencies_do_not_hide_wrong_joint_ones():
    from pardec.evaluation.checker.frequencies import first_deviation

    uniform = dict.fromkeys(itertools.product((0, 1), repeat=4), 1 / 16)
    assert first_deviation(uniform, list(uniform) * 100) is None
    assert first_deviation(uniform, [each for each in uniform if each[1] == each[2]] * 200).positions == (1, 2)


def test_the_case_that_is_shown_is_small_and_fails():
    detail = pardec.check_strategy(BiasedVerifier(), only=["greedy_tokens"]).results[0].detail
    limit, position = (int(re.search(pattern, detail)[1]) for pattern in (r"max_new_tokens=(\d+)", r"position (\d+)"))
    prompt = [int(token) for token in re.search(r"prompt \[(.*)\]", detail)[1].split(",")]
    model = tiny_subjects()[-1].model
    wrong, right = (
        model.generate(prompt, s, max_new_tokens=limit).token_ids for s in (BiasedVerifier(), "autoregressive")
    )
    assert wrong[:position] == right[:position]
    assert f"expected token {right[position]}, got token {wrong[position]}" in detail
    assert limit <= position + 2
    assert len(prompt) <= 5


def test_the_command_fails_with_its_check_and_runs_on_a_checkpoint(chat_folder, tmp_path):
    (tmp_path / "idle.py").write_text(
        "import jax.numpy as jnp, pardec\n"
        "class Idle(pardec.Drafter):\n"
        "    def propose(self, state, row): return pardec.Tree.chain(jnp.array([1]), valid=False)\n"
    )
    done = run("check", "--plugin", tmp_path / "idle.py", "--model", chat_folder, "--only=stop_tokens,drafts_accepted")
    assert done.returncode == 1
    assert re.search(
        r"ok +stop_tokens.*FAILED +drafts_accepted .* on this model.*idle: 1 ok, 1 failed, 0 skipped",
        done.stdout,
        re.DOTALL,
    )
