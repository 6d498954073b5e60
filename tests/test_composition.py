"""Any drafter with any verifier, merges, and a user's method with a draft model or a resource."""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from commands import run
from fakes import Counter, counting_model, table_model

import pardec
from pardec.drafting.verifier import BUILT_IN as VERIFIERS
from pardec.runtime.registry import BUILT_IN, STRATEGIES, parse_strategy

LIKELY = Path(__file__).parents[1] / "examples" / "likely.py"
DRAFTERS = sorted(name for name in BUILT_IN if issubclass(STRATEGIES[name], pardec.Drafting))
GUARANTEES = dict(zip(VERIFIERS, ["exact", *["distribution"] * 3, *["lossy"] * 3], strict=True))


@pytest.fixture(autouse=True)
def only_built_in_verifiers_afterwards():
    yield
    known = pardec.drafting.verifier.VERIFIERS
    for name in set(known) - set(VERIFIERS):
        del known[name]


@pytest.mark.parametrize("drafter", [*DRAFTERS, "speculative+lookup", "eagle+hydra"])
def test_the_verifier_sets_the_guarantee_and_is_spelled(drafter):
    for name, guarantee in GUARANTEES.items():
        strategy = parse_strategy(f"{drafter}:verifier={name}")
        assert (strategy.guarantee, strategy.as_verifier().name) == (guarantee, name)
        assert parse_strategy(str(strategy)) == strategy


@pytest.mark.parametrize(
    ("alias", "spec"),
    [("blockwise:accept_top=3", "blockwise:verifier=top_k:3"), ("medusa:accept=typical", "medusa:verifier=typical")],
)
def test_the_older_spellings_pick_the_same_verifiers(alias, spec):
    assert parse_strategy(alias).as_verifier() == parse_strategy(spec).as_verifier()


class Skips(pardec.Drafter):
    def propose(self, state, row):
        return pardec.Tree.chain(row.root + jnp.array([2, 4, 6]))


def skipping_model():
    """The likeliest token is the last one plus 1, and then come plus 2 and plus 3."""
    return table_model(sum((4 - step) * np.roll(np.eye(64), step, axis=1) for step in (1, 2, 3)))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (Skips(verifier="top_k:1"), [1, 2, 3, 4]),
        (Skips(verifier="top_k:2"), [2, 4, 6, 7]),
        (Skips(verifier="lenient:0.37"), [1, 2, 3, 4]),  # the second token is 1 / e as likely as the first
        (Skips(verifier="lenient:0.36"), [2, 4, 6, 7]),
        (pardec.Merged((pardec.Lookup(), Skips()), verifier="top_k:2"), [2, 4, 6, 7]),
        (pardec.DraftAndVerify(Skips(), "top_k:2"), [2, 4, 6, 7]),
        (pardec.DraftAndVerify(Skips(), "top_k:2", budget=2), [2, 3, 5, 6]),
    ],
    ids=str,
)
def test_a_drafter_a_merge_and_the_step_take_a_verifier(strategy, expected):
    assert skipping_model().generate([0], strategy, max_new_tokens=4).token_ids == expected


def test_a_users_verifier_takes_numbers_and_may_be_defined_again():
    model = skipping_model()
    for accepts_more in (0, 1):

        @pardec.verifier("lossy")
        def near(proposal, logits, row, gap=0.5, accepts_more=accepts_more):
            def is_near(row, logits, token):
                return logits[token] >= logits.max() - gap - accepts_more

            return pardec.longest_accepted(proposal.tree, logits, row, is_near)

        first = model.generate([0], Skips(verifier="near"), max_new_tokens=4).token_ids[0]
        assert first == 1 + accepts_more
    assert model.generate([0], Skips(verifier="near:0.1:0"), max_new_tokens=4).token_ids[0] == 1


def test_a_subclass_of_a_merge_is_asked():
    class Shortened(pardec.Merged):
        def propose(self, state, row):
            tree = super().propose(state, row)
            return tree.keeping(tree.depths() < 3)

    assert counting_model().generate([0], Shortened((Counter(),), min_score=0), max_new_tokens=12).passes == 4


def test_a_wrapped_merge_tells_its_parts_where_their_nodes_went():
    merge = pardec.Merged((pardec.Jacobi(), pardec.Lookahead(from_text=False)), nodes=16, min_score=0)
    names = ("init", "observe", "propose", "update")
    wrapper = type("Wrapper", (pardec.Drafter,), {name: staticmethod(getattr(merge, name)) for name in names})()
    model = table_model(np.roll(np.eye(6), 1, axis=1))
    direct, wrapped = (model.generate([0], each, max_new_tokens=60).token_passes for each in (merge, wrapper))
    assert wrapped == direct and direct[-1] < 40


def test_a_resource_is_loaded_once_and_sizes_are_known():
    loads = []

    @dataclasses.dataclass(frozen=True)
    class Successors(pardec.Resource):
        def load(self, loader):
            loads.append(None)
            return np.roll(np.arange(loader.vocab_size), -1)

    class Follows(pardec.Drafter):
        def required_resources(self):
            return (Successors(),)

        def init(self, row):
            return jnp.zeros(row.hidden_size)

        def propose(self, state, row):
            return pardec.Tree.chain(row.resources[Successors()][row.root][None])

        def update(self, state, row, outcome):
            return outcome.hidden[0]

    model = counting_model()
    assert [model.generate([start], Follows(), max_new_tokens=8).passes for start in (0, 60)] == [4, 4]
    assert len(loads) == 1


def test_the_command_checks_a_plugins_verifier():
    done = run("check", "--plugin", LIKELY, "--only=kept_logits,sampled_tokens")
    assert "lookup+recycling: 1 ok, 0 failed, 1 skipped" in done.stdout, done


def requiring(keys):
    return type("Mine", (pardec.Lookup,), {"required_resources": lambda self: keys})()


def chain_with_one_flag(rows):
    return pardec.sample_chain(lambda rows, *_: (jnp.zeros((1, rows.vocab_size)), (), rows.done.any()), rows, (), 2)


def batch_drafter(propose):
    return type("Mine", (pardec.BatchDrafter,), {"propose": lambda self, state, rows, cache: propose(rows)})()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: "lookup:verifier=typicl", "Did you mean typical"),
        (lambda: "lookup:verifier=top_k:1.5", "must be a whole number"),
        (lambda: "lookup:verifier=top_k:2:3", "too many numbers"),
        (lambda: "diffusion:verifier=typical", "diffusion option"),
        (lambda: pardec.Merged((pardec.Lookup(verifier="typical"), Skips())), "Give verifier= to the merge"),
        (lambda: pardec.DraftAndVerify("lookup"), "takes a drafter"),
        (lambda: pardec.verifier(lambda proposal, logits, row: None), "states its guarantee"),
        (lambda: batch_drafter(lambda rows: pardec.Proposal.chain(rows.tokens[:, :2])), "a Proposal and the state"),
        (lambda: batch_drafter(lambda rows: (pardec.Proposal.chain(rows.root), ())), r"shape \[rows, tokens\]"),
        (lambda: batch_drafter(lambda rows: rows.resources[pardec.DraftModel()]), "has not declared"),
        (lambda: batch_drafter(chain_with_one_flag), "which rows go on"),
        (lambda: requiring((pardec.DraftModel,)), "a tuple of instances"),
        (lambda: pardec.Merged((requiring(pardec.DraftModel()), Skips())), "mine.required_resources gave"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(pardec.UsageError, match=message):
        counting_model().generate([1], build(), max_new_tokens=4)
