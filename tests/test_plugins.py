"""Writing a strategy: the tutorial, the registry, and the messages for a method's mistakes."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from commands import records, run
from fakes import counting_model, next_logits, tiny_model

import pardec
from pardec import Tree
from pardec.cli.plugins import load_plugin
from pardec.runtime import registry
from pardec.runtime.catalogue import catalogue

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "favourites.py"


@pytest.fixture(autouse=True)
def only_built_in_strategies_afterwards():
    yield
    for name in set(registry.STRATEGIES) - registry.BUILT_IN:
        del registry.STRATEGIES[name]


@pytest.mark.parametrize(
    ("name", "lines"), [("favourites", 49), ("likely", 20), ("remasking", 60), ("editing", 20), ("thinking_budget", 60)]
)
def test_the_examples_are_short_and_public(name, lines):
    source = EXAMPLE.with_name(f"{name}.py").read_text()
    assert len(source.splitlines()) <= lines
    assert set(re.findall(r"pardec\.(\w+)", source)) <= set(pardec.__all__)
    assert not re.search(r"\._|from pardec", source)


def test_all_that_the_built_in_strategies_import_is_public():
    assert set(pardec.api.__all__) <= set(pardec.__all__)


def test_the_further_examples_keep_their_guarantees():
    rejection, plain = load_plugin(EXAMPLE.with_name("beyond_drafters.py"))
    for strategy, only in ((rejection, ["sampled_frequencies", "drafts_accepted"]), (plain, ["sampled_tokens"])):
        report = pardec.check_strategy(strategy(), only=only)
        assert report.passed == only, report


@pytest.mark.full
def test_the_tutorials_drafter_passes_the_checker_offline():
    done = run("check", "--plugin", EXAMPLE, "--strategy=favourites:depth=4", HF_HUB_OFFLINE="1")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "favourites: 10 ok, 0 failed, 2 skipped")


def test_a_plugin_decodes_as_its_class_does_in_python(chat_folder, tmp_path):
    arguments = ["--model", chat_folder, "--prompt=abab", "--max_new_tokens=90", "--output", tmp_path / "out.jsonl"]
    run("decode", "--plugin", EXAMPLE, "--strategy=favourites+lookup:depth=2", "--logprobs", *arguments)
    (favourites,) = load_plugin(EXAMPLE)
    strategy = pardec.Merged((favourites(depth=2), pardec.Lookup()))
    expected = pardec.load(chat_folder).generate("abab", strategy, max_new_tokens=90, logprobs=True)
    (record,) = records(tmp_path / "out.jsonl")
    assert (record["token_passes"], record["logprobs"]) == (expected.token_passes, expected.logprobs)


def test_the_list_shows_every_option_with_its_help():
    listing = run("bench", "--plugin", EXAMPLE, "--list").stdout
    assert re.search(r"favourites \(exact\)\n  Drafts the tokens.*\n +depth=3 +Length of the chain", listing)
    assert all(f"{option.name}={option.default}" in listing for entry in catalogue() for option in entry.options)


def test_log_probabilities_are_the_models_own():
    model, prompt = tiny_model(), [3, 1, 4, 1, 5]
    result = model.generate(np.array(prompt), "lookahead", temperature=0.5, top_k=4, logprobs=True, max_new_tokens=60)
    law = scipy.special.log_softmax(next_logits(model, prompt + result.token_ids).astype(float), axis=1)
    np.testing.assert_allclose(result.logprobs, law[np.arange(60) + 4, result.token_ids], atol=1e-5)
    assert result.passes < 60


def drafter(**methods):
    """A drafter named `mine`, which guesses one token unless `methods` say otherwise."""
    methods = {"propose": lambda self, state, row: Tree.chain(row.root[None] + 1)} | methods
    return type("Mine", (pardec.Drafter,), methods)()


def proposing(tree):
    return drafter(propose=lambda self, state, row: tree(row) if callable(tree) else tree)


THREE = Tree.chain(jnp.array([4, 5]))


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (proposing(jnp.array([1, 2])), r"mine.propose must return a Tree, not an array.*Tree.chain"),
        (
            proposing(THREE._replace(tokens=jnp.ones(3))),
            "mine.propose: the tree's tokens must hold integers, not float32",
        ),
        (proposing(THREE._replace(parents=jnp.zeros(2, int))), r"the tree's parents must have shape \[3\], not \[2\]"),
        (proposing(THREE._replace(valid=jnp.ones(3, int))), "the tree's valid must hold booleans"),
        (proposing(THREE._replace(scores=None)), "the tree's scores must be an array"),
        (proposing(lambda row: Tree.chain(row.tokens[None, :2])), r"shape \[n\], not \[1, 2\]"),
        (proposing(Tree.chain(jnp.zeros(300, int))), "1 to 256 nodes"),
        (proposing(THREE._replace(parents=jnp.array([0, 2, 0]))), "mine.propose gave node 1 the parent 2"),
        (
            pardec.Merged(
                (pardec.Lookup(), proposing(lambda row: THREE._replace(parents=jnp.array([0, 0, 4 - row.length]))))
            ),
            "mine.propose gave node 2 the parent -",
        ),
        (
            proposing(lambda row: THREE if row.root > 1 else None),
            r"test_plugins.py, line \d+: .*row.root > 1.*jnp.where",
        ),
        (
            proposing(lambda row: row.tokens + jnp.ones(7)),
            r"mine.propose failed at test_plugins.py.*incompatible shapes",
        ),
        (drafter(verify=lambda *_: pardec.Verdict(0, 999)), "mine gave the token 999"),
        (drafter(init=lambda self, row: {"seen": "no"}), r"mine.init: state\['seen'\] is a str"),
        (
            drafter(init=lambda self, row: 0, update=lambda self, *_: None),
            "mine.update must return the state in the form",
        ),
        (
            drafter(
                init=lambda self, row: {"n": jnp.zeros(2, int)}, observe=lambda self, state, *_: {"n": state["n"] / 2}
            ),
            r"mine.observe changed state\['n'\] from int32\[2\] to float32\[2\]",
        ),
        (
            drafter(verify=lambda self, tree, *_: pardec.Verdict(0, tree.tokens)),
            r"mine.verify: the token must have shape \[\]",
        ),
        (
            drafter(
                step=lambda self, state, rows, model, cache: model(
                    rows.tokens[:, :2], rows.tokens[:, :2], rows.done, cache
                )
            ),
            r"mine.step: the model's mask must have shape \[1, 2, 2\]",
        ),
        (
            drafter(
                step=lambda self, state, rows, model, cache: pardec.Step(
                    rows.tokens[:, :2], rows.length, cache, state, jnp.zeros((1, 1))
                )
            ),
            r"mine.step: the logprobs must have shape \[1, 2\]",
        ),
        (
            drafter(
                step=lambda self, state, rows, model, cache: pardec.Step(rows.tokens, 0 * rows.length, cache, state)
            ),
            "mine gave no token in 1024 steps",
        ),
    ],
)
def test_mistakes_are_told_in_the_drafters_terms(strategy, message):
    with pytest.raises(pardec.UsageError, match=re.compile(message, re.DOTALL)) as caught:
        counting_model().generate([1, 2, 3], strategy, max_new_tokens=20)
    assert len(str(caught.value).splitlines()) <= 3


def test_every_call_of_the_model_counts_as_a_pass():
    def step(self, state, rows, model, cache):
        pardec.Drafter.step(self, state, rows, model, cache)
        return pardec.Drafter.step(self, state, rows, model, cache)

    result = counting_model().generate([1], drafter(step=step), max_new_tokens=6)
    assert (result.passes, result.positions, result.token_passes) == (6, 12, [2, 2, 4, 4, 6, 6])


def test_uncompiled_a_drafter_sees_plain_values_and_its_own_exceptions():
    roots = []

    def propose(row):
        roots.append(int(row.root))
        return Tree.chain([roots[-1] + 1 if row.root > 10 else 0])

    with jax.disable_jit():
        results = list(counting_model().generate_many([[1], [20]], proposing(propose), batch_size=2, max_new_tokens=2))
        with pytest.raises(ZeroDivisionError):
            counting_model().generate([1], proposing(lambda row: 1 / 0))
    assert [(result.token_ids, result.passes) for result in results] == [([2, 3], 2), ([21, 22], 1)]
    assert roots[:3] == [1, 20, 2]


def test_eager_prints_and_gives_the_compiled_tokens(chat_folder, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import sys, pardec\n"
        "class Noisy(pardec.Jacobi):\n"
        "    def propose(self, state, row):\n"
        "        print('length', row.length, file=sys.stderr)\n"
        "        return super().propose(state, row)\n"
    )
    arguments = ["--model", chat_folder, "--raw", "--prompt=abc", "--max_new_tokens=3"]
    done = run("decode", "--plugin", tmp_path / "noisy.py", "--strategy=noisy", "--eager", *arguments)
    assert "length 4\n" in done.stderr
    assert done.stdout == pardec.load(chat_folder).generate("abc", raw=True, max_new_tokens=3).text + "\n"


HEAD = "import dataclasses, pardec\n"
BODY = "    def propose(self, state, row): ...\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "is not a file"),
        ("x = 1\n", "defines no strategy"),
        ("def broken(:\n", "SyntaxError.*line 1"),
        ("x = 1\nimport nothing_like_it\n", "line 2: import nothing_like_it"),
        (HEAD + "class A(pardec.Drafter): pass\n", "lacks the method propose"),
        (HEAD + "class A(pardec.Drafter):\n    size: int = 3\n" + BODY, r"Decorate it with @dataclass\(frozen=True\)"),
        (HEAD + "@dataclasses.dataclass\nclass A(pardec.Drafter):\n" + BODY, r"@dataclass\(frozen=True\)"),
        (HEAD + "class A(pardec.Drafter):\n    def __init__(self, size): ...\n" + BODY, "defines __init__"),
        (HEAD + "class A(pardec.Drafter):\n    def updat(self): ...\n" + BODY, "Did you mean update"),
        (HEAD + "@dataclasses.dataclass(frozen=True)\nclass A(pardec.Lookup):\n    start: int = 1\n", "would hide"),
        (HEAD + "class A(pardec.BatchDrafter):\n" + BODY, r"must take \(self, state, rows, cache\)"),
        (HEAD + "class A(pardec.DraftChain):\n    def init(self, row): ...\n", "never called.*Define start"),
        (HEAD + "class Jacobi(pardec.Drafter):\n" + BODY, "built-in"),
        (HEAD + "class A(pardec.Strategy):\n    def step(self, *_): ...\n", "must set guarantee"),
    ],
)
def test_bad_plugins(tmp_path, source, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(pardec.UsageError, match=message):
        load_plugin(tmp_path / "mine.py")


def test_a_plugin_keeps_a_name_that_a_later_release_gave_to_a_built_in(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.STRATEGIES, "mtp", pardec.Mtp)
    (tmp_path / "mine.py").write_text(HEAD + "class Mtp(pardec.Drafter):\n" + BODY)
    load_plugin(tmp_path / "mine.py")
    assert not isinstance(registry.parse_strategy("mtp"), pardec.Mtp)


@pytest.mark.parametrize("base", [pardec.Blockwise, pardec.Medusa])
def test_a_subclass_of_a_head_drafter_keeps_its_head_and_its_own_guarantee(base):
    mine = type("Mine", (base,), {"guarantee": "lossy", "verify": lambda *_: pardec.Verdict(0, 0)})()
    assert (mine.guarantee, mine.required_resources()) == ("lossy", (pardec.TrainedHead(base.name),))
    with pytest.raises(pardec.UsageError, match="cannot be merged"):
        pardec.Merged((mine, pardec.Lookup()))


def test_text_is_no_boolean():
    with pytest.raises(pardec.UsageError, match="verified must be true or false"):
        pardec.SetBlock(verified="false")


def test_plain_fields_are_options():
    @pardec.register
    @dataclasses.dataclass(frozen=True)
    class MyMethod(pardec.Autoregressive):
        size: int
        path: str = "A"
        rate: float | None = None

    assert registry.parse_strategy("my_method:size=-2,path=My/File,rate=1e-3") == MyMethod(-2, "My/File", 0.001)
    with pytest.raises(pardec.UsageError, match="my_method:size=VALUE"):
        registry.parse_strategy("my_method")
    with pytest.raises(pardec.UsageError, match="size is a list"):
        MyMethod([1])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model, hidden, cache: model.logits(jnp.tile(hidden, 50)), r"hidden must have shape \[1, 1, 32\]"),
        (lambda model, hidden, cache: model.logits(hidden, jnp.ones((1, 9), bool)), "wanted must have shape"),
        (lambda model, hidden, cache: cache.commit(jnp.zeros((1, 1), int)), "mask of booleans"),
        (lambda model, hidden, cache: cache.commit(jnp.ones((1, 9), bool)), "keep must have shape"),
        (lambda model, hidden, cache: model(hidden[..., :3], [[0]], [[[True]]], cache), "inputs must have shape"),
    ],
)
def test_no_wrong_shape_reaches_the_kernels(misuse, message):
    def step(self, state, rows, model, cache):
        misuse(model, *model(model.embed(rows.tokens[:, :1]), [[0]], [[[True]]], cache))

    with pytest.raises(pardec.UsageError, match=message):
        tiny_model().generate([1], drafter(step=step))


def test_a_helper_may_be_named_almost_like_a_hook():
    def propose(self, state, row):
        return Tree.chain(row.root + self.steps(), self.ready())

    mine = drafter(propose=propose, steps=lambda self: jnp.array([1, 2]), ready=lambda self: True)
    assert counting_model().generate([1], mine, max_new_tokens=6).passes == 2


def test_a_path_in_an_option_may_hold_commas_and_plus_signs(tmp_path):
    (path := tmp_path / "lookup+recycling,nodes=4.jsonl").write_text('{"text": "a"}')
    assert registry.parse_strategy(f"lookup:corpus={path},nodes=3") == pardec.Lookup(corpus=str(path), nodes=3)


def test_pardecs_own_fault_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("pardec.drafting.step.run_target", None)
    with pytest.raises(TypeError, match="not callable"):
        counting_model().generate([1], "lookup")
