"""What auto chooses on machines whose costs are given, and the files that lookup and recycling may draw on."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
from commands import records, run
from fakes import counting_model, tiny_layers, tiny_model
from test_speculation import with_draft
from training_runs import write_jsonl

import pardec
from pardec.drafting.calibration import Calibration
from pardec.models.tiny import TINY
from pardec.runtime.costs import MeasuredMachine
from pardec.runtime.programs import Engine
from pardec.runtime.settings import Settings
from pardec.strategies.corpus import CONTEXT, Corpus

PROMPT = [3, 9, 14, 1, 7, 20]


@dataclasses.dataclass(frozen=True)
class Priced(pardec.Auto):
    """On a large model, where `free` positions of a pass cost nothing and each further one a `free`-th."""

    free: float = 6
    draft_cost: float = 0.2
    copy_cost: float | None = None
    skips_padding: bool = True
    overhead: float = 0  # of a whole step
    overhead_with_draft: float = 0

    def planned(self, machine):
        def costs(given, widths, draft=None):
            cost = {None: 1, pardec.SelfDraft(4): self.copy_cost or self.draft_cost}.get(draft, self.draft_cost)
            plain = max(1, given.batch_size / self.free)
            return [cost * max(1, given.batch_size * w / self.free) / plain for w in widths]

        def step_cost(given, plan):
            search = plan.drafter.search
            drafting = search.rounds * self.draft_cost + bool(search.rounds) * self.overhead_with_draft
            return costs(given, [search.nodes])[0] + drafting + self.overhead

        facts = {"costs": costs, "step_cost": step_cost, "weight_bytes": 1e9, "skips_padding": self.skips_padding}
        return super().planned(type("Given", (MeasuredMachine,), facts)(*vars(machine).values()))


def decode(model, strategy, batch_size=1, **settings):
    settings = {"max_new_tokens": 100, "temperature": 0.6, "batch_size": batch_size, **settings}
    found, plain = (
        next(model.generate_many([PROMPT] * batch_size, s, **settings)) for s in (strategy, "autoregressive")
    )
    assert found.token_ids == plain.token_ids
    return found


def test_the_width_follows_the_costs_and_a_large_batch_decodes_plainly():
    narrow, wide = (decode(tiny_model(), Priced(free=free)) for free in (3, 12))
    assert "the model itself at 4 bits" in wide.plan
    assert narrow.positions / narrow.passes < 4 < wide.positions / wide.passes
    assert 2 < narrow.tokens_per_pass < wide.tokens_per_pass
    full = decode(tiny_model(), Priced(free=2), batch_size=8)
    assert full.plan.startswith("plain decoding") and full.positions == full.passes == 100


def test_a_row_drafts_more_once_its_batch_mates_have_finished():
    def passes(others_limit):
        overrides = [{"max_new_tokens": 100}, *[{"max_new_tokens": others_limit}] * 3]
        rows = tiny_model().generate_many(
            [PROMPT] * 4, Priced(free=4), batch_size=4, overrides=overrides, temperature=0.6
        )
        return next(rows).passes

    assert passes(2) < 0.6 * passes(100)


def test_a_dear_draft_is_left_out():
    plans = [
        Priced(draft_cost=cost).planned(MeasuredMachine(with_draft().engine, 1, 128)).describe_plan()
        for cost in (0.1, 0.9)
    ]
    assert "the model itself" in plans[0] and plans[1].startswith("lookup+recycling;")


def final_throughput(model, strategy):
    settings = Settings(max_new_tokens=120, temperature=2.0)
    run = model.begin([model.request(PROMPT, settings)], 1, strategy, settings)
    run.finish()
    return run.state.schedule


def good_and_bad_draft():
    good, bad = with_draft(), with_draft().with_end_tokens(())
    wrong = pardec.models.tiny.tiny_transformer(good.kernels, counting=True)
    bad.engine = good.engine.with_weights_of(good.engine.model, {"model": wrong})
    return good, bad


def test_a_draft_that_is_wrong_is_given_up_during_the_run():
    kept, dropped = (final_throughput(model, Priced(draft_cost=0.25, copy_cost=9.0)) for model in good_and_bad_draft())
    assert kept.tokens > 1.5 * dropped.tokens and dropped.cost - 1 < (kept.cost - 1) / 2


def test_a_cheap_draft_guesses_for_the_copy_which_overrules_it():
    both, (good, bad) = Priced(draft_cost=0.03, copy_cost=0.2), good_and_bad_draft()
    found = decode(bad, both, temperature=2.0)
    assert "the draft model at 8 bits" in found.plan and "the model itself at 4 bits" in found.plan
    assert found.tokens_per_pass > 2.5
    assert final_throughput(good, both).rate > 1.2 * final_throughput(bad, both).rate


def test_where_padding_is_not_free_one_width_is_chosen_and_no_copy_made():
    found = decode(tiny_model(), Priced(free=16, skips_padding=False))
    assert found.plan.startswith("lookup+recycling; up to 16 positions")
    model, dear = tiny_model(context=512), Priced(free=1.8, skips_padding=False)
    cold, hot = (decode(model, dear, temperature=heat, max_new_tokens=500) for heat in (0.3, 30.0))
    assert cold.positions > 1.9 * cold.passes
    assert hot.positions < 1.5 * hot.passes, "on text that cannot be guessed, most steps are plain"


def test_a_merged_drafter_that_is_always_wrong_loses_its_score():
    class Wrong(pardec.Drafter):
        def propose(self, state, row):
            return pardec.Tree.chain(row.root[None], chances=0.6)

    merges = (pardec.Merged((drafter,), min_score=0.4) for drafter in (Wrong(), pardec.Calibrated(Wrong())))
    trusted, judged = (counting_model().generate([1], merge, max_new_tokens=60) for merge in merges)
    assert trusted.positions - trusted.passes == 59
    assert 10 < judged.positions - judged.passes < 30


def test_calibration_keeps_a_drafters_plan_and_refuses_its_verifier():
    result = counting_model().generate([1], pardec.Calibrated(pardec.Auto()), max_new_tokens=4)
    assert result.plan.startswith("plain decoding")
    with pytest.raises(pardec.UsageError, match="its own verifier"):
        pardec.Calibrated(pardec.Lookup(verifier="typical"))


def test_two_drafts_serve_a_batch_whose_rows_end_apart():
    model, prompts = good_and_bad_draft()[1].with_end_tokens((5, 11)), [PROMPT, PROMPT[:2], PROMPT * 3]
    found, plain = (
        list(model.generate_many(prompts, strategy, batch_size=3, max_new_tokens=60, temperature=2.0))
        for strategy in (Priced(free=18, draft_cost=0.03, copy_cost=0.2), "autoregressive")
    )
    assert found[0].plan.count(" of a pass") == 2 and len({len(row.token_ids) for row in plain}) > 1
    assert [row.token_ids for row in found] == [row.token_ids for row in plain]


def test_auto_merges_heads():
    from pardec.evaluation.checker.subjects import tiny_subjects

    assert decode(tiny_subjects(("hydra",))[1].model, Priced()).plan.startswith("lookup+recycling+hydra")


def test_a_constant_changes_the_plan():
    machine = MeasuredMachine(tiny_model().engine, 1, 128)
    usual, narrow = (Priced(max_cost_with_draft=cost).planned(machine).describe_plan() for cost in (1.42, 1.2))
    assert "up to 8 positions" in usual and "up to 7 positions" in narrow
    assert str(pardec.Auto()) == "auto:draft=auto,corpus=none,warm=none"
    assert tiny_model().strategy("auto:beam=2") == pardec.Auto(beam=2) and "beam=2" in str(pardec.Auto(beam=2))


def test_costs_are_measured_once_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PARDEC_CACHE", str(tmp_path))
    machine = MeasuredMachine(with_draft(layers=TINY.layers[:1]).engine, 1, 96)
    costs = machine.costs([1, 2, 4])
    (path,) = (tmp_path / "costs").iterdir()
    narrow, wide = json.loads(path.read_text())["costs"]
    assert costs == sorted(costs) and machine.costs([1, 12]) == pytest.approx([1, wide / narrow])
    in_proportion = '{"costs": [1, 12]}'
    for content, is_read in ((in_proportion, True), (in_proportion[:-2], False)):
        path.write_text(content)
        machine.engine.measured.clear()
        assert (machine.costs([1, 2, 4]) == pytest.approx([1, 2, 4])) == is_read
    for other in (machine, MeasuredMachine(machine.engine, 2, 1024)):
        other.costs([1, 2, 4], pardec.DraftModel())
    assert len(list(path.parent.iterdir())) == 2, "one measurement serves all sizes"
    smaller = pardec.models.tiny.tiny_transformer(
        machine.engine.model.kernels, layers=tiny_layers(mlp={"intermediate_size": 32})
    )
    MeasuredMachine(Engine(smaller, TINY.vocab_size, machine.engine.heads), 1, 96).costs([1, 2, 4], pardec.DraftModel())
    assert len(list(path.parent.iterdir())) == 4, "a draft's cost is relative to its target"
    monkeypatch.setattr(pardec.runtime.costs, "source_digest", lambda: "other kernels")
    machine.engine.measured.clear()
    machine.costs([1, 2, 4])
    assert len(list(path.parent.iterdir())) == 5, "costs do not outlive the kernels"


def test_calibration_learns_the_true_chances():
    rng, calibration, claims = np.random.default_rng(0), Calibration.identity(), jnp.array([0.9, 0.5, 0.2])
    truth, seen = np.array([0.52, 0.27, 0.15]), []
    for _ in range(400):
        calibration = calibration.learn(claims, rng.random(3) < truth, jnp.ones(3, bool), 0.08)
        seen.append(calibration(claims))
    np.testing.assert_allclose(np.mean(seen[100:], 0), truth, atol=0.06)


def test_a_corpus_gives_the_longest_match_that_a_scan_finds():
    rng = np.random.default_rng(0)
    texts = [rng.integers(0, 4, size).tolist() for size in (300, 1, 0, 40, 700)]
    corpus = Corpus(*map(jnp.asarray, Corpus.of(texts)))
    for context in rng.integers(0, 5, (12, CONTEXT)):
        matches = [
            (int(np.cumprod([a == b for a, b in zip(text[end::-1], context, strict=False)]).sum()), text[end + 1])
            for text in texts
            for end in range(len(text) - 1)
        ]
        (token,), length = corpus.continuation(jnp.asarray(context), 1)
        assert length == max(matches)[0] and (length, token) in matches


class Numbers(pardec.text.tokenizer.Tokenizer):
    def encode(self, prompt, raw):
        return [int(word) for word in prompt.split()]


def test_a_corpus_is_copied_from_and_read_again_when_it_changes(tmp_path):
    model, path = counting_model(tokenizer=Numbers()), tmp_path / "corpus.jsonl"
    for text, passes in (("9 8 7", 24), (" ".join(map(str, range(40))), 4)):
        write_jsonl(path, [{"text": "50 51"}, {"text": text}])
        assert model.generate([1, 2, 3], f"lookup:corpus={path}", max_new_tokens=24).passes == passes
    write_jsonl(path, [{"text": "1"}])
    for name, message in ((path, "no text of two tokens"), (tmp_path / "absent", "is not a file")):
        with pytest.raises(pardec.UsageError, match=message):
            model.generate([1], f"lookup:corpus={name}")


def test_a_saved_table_warms_only_those_who_ask(chat_folder, tmp_path):
    table, flags = tmp_path / "table", ["--model", chat_folder, "--max_new_tokens=40", "--output", tmp_path / "out"]
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in ("Hello", "one two", "Hello")])
    done = run("decode", *flags, "--prompts", prompts, "--batch_size=2", "--save_table", table)
    cold, _, again = records(tmp_path / "out")
    assert done.returncode == 0 and cold["passes"] == again["passes"]
    model = pardec.load(chat_folder)
    warm = model.generate("Hello", f"recycling:warm={table}", max_new_tokens=40)
    assert warm.token_ids == cold["token_ids"] and warm.passes < 0.8 * cold["passes"]
    assert (
        f"with {model.save_table(tmp_path / 'same', ['Hello', 'one two'], max_new_tokens=40)} predictions"
        in done.stderr
    )

    (tmp_path / "cut").write_bytes(table.read_bytes()[:-9])
    for other, path, message in ((tiny_model(), table, "another tokenizer"), (model, tmp_path / "cut", "damaged")):
        with pytest.raises(pardec.UsageError, match=message):
            other.generate([1], f"recycling:warm={path}")


def test_a_batchs_costs_follow_the_slope_beyond_the_bend(monkeypatch):
    timed = {1: 1.0, 12: 1.25, 32: 3.75}  # a pass of 12 positions still hides behind reading the weights
    monkeypatch.setattr(MeasuredMachine, "_measured", lambda _, widths, subject: [timed[width] for width in widths])
    monkeypatch.setattr(MeasuredMachine, "skips_padding", True)
    assert MeasuredMachine(tiny_model().engine, 1, 96).costs([12, 20, 48]) == pytest.approx([1.25, 2.25, 5.75])
