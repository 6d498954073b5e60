"""Seeded properties of trees, masks, merges, commits and rankings, against plain Python."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fakes import next_logits, tiny_model

from pardec.core.ranking import argmax, top_k
from pardec.drafting.search import best_first_tree
from pardec.drafting.tree import Tree, merge_trees
from pardec.kernels.target import as_if_on
from pardec.strategies.ring import Ring


def random_tree(rng, size, vocabulary=3):
    parents = np.array(
        [0] + [rng.integers(max(0, node - rng.choice([1, 9])), node) for node in range(1, size)], np.int32
    )
    scores = np.ones(size, np.float32)
    for node in range(1, size):
        scores[node] = scores[parents[node]] * rng.uniform(0.1, 0.9)
    return Tree(*map(jnp.asarray, (rng.integers(0, vocabulary, size), parents, rng.random(size) < 0.9, scores)))


def lineage(tree, node):
    return [*lineage(tree, int(tree.parents[node])), node] if node else [0]


def guesses(tree):
    """Each usable node's path of tokens."""
    tree = jax.tree.map(np.array, tree)
    lines = {node: lineage(tree, node)[1:] for node in range(len(tree.tokens))}
    return {node: tuple(tree.tokens[line]) for node, line in lines.items() if tree.valid[line].all()}


@pytest.mark.parametrize("size", [1, 2, 5, 17])
def test_a_node_sees_its_lineage(size):
    rng = np.random.default_rng(size)
    for tree in [Tree.chain(jnp.arange(size - 1)), *(random_tree(rng, size) for _ in range(10))]:
        lines = [lineage(tree, node) for node in range(size)]
        assert [np.flatnonzero(row).tolist() for row in tree.ancestors()] == lines
        assert tree.depths().tolist() == [len(line) - 1 for line in lines]
        assert np.flatnonzero(tree.keeping(jnp.ones(size, bool)).valid).tolist() == list(guesses(tree))


@pytest.mark.parametrize("budget", [1, 6, 30])
def test_a_merge_keeps_the_likeliest_distinct_paths(budget):
    rng, merged = np.random.default_rng(budget), jax.jit(lambda trees: merge_trees(trees, budget))
    for _ in range(40):
        trees = [random_tree(rng, size) for size in (9, 1, 12)]
        best = {}
        for tree in trees:
            for node, path in guesses(tree).items():
                best[path] = max(best.get(path, 0), float(tree.scores[node]))

        result, places = merged(trees)
        kept = guesses(result)
        assert sorted(kept.values()) == sorted(sorted(best, key=best.get, reverse=True)[:budget])
        assert (np.array(result.parents[1:]) < np.arange(1, budget)).all()
        where = {path: node for node, path in kept.items()}
        for tree, place in zip(trees, places, strict=True):
            paths = guesses(tree)
            assert place.tolist() == [where.get(paths.get(node), -1) for node in range(len(place))]


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_trees_commits_and_truncation_give_the_logits_of_plain_text(kernels):
    rng, model = np.random.default_rng(0), tiny_model(kernels)
    transformer = model.engine.model

    @jax.jit
    def feed(trees, cache, keep):
        positions = cache.length[:, None] + jax.vmap(Tree.depths)(trees)
        hidden, pending = transformer(trees.tokens, positions, jax.vmap(Tree.ancestors)(trees), cache)
        return transformer.logits(hidden), pending.length, pending.commit(keep)

    texts, cache = [[], [], []], transformer.empty_cache(3, 64)
    for _ in range(12):
        trees = [random_tree(rng, 7, model.vocab_size) for _ in texts]
        kept = [lineage(tree, rng.integers(7)) if rng.random() < 0.8 else [] for tree in trees]
        keep = np.stack([np.isin(range(7), nodes) for nodes in kept])
        logits, lengths, cache = feed(jax.tree.map(lambda *rows: jnp.stack(rows), *trees), cache, keep)
        assert lengths.tolist() == [len(text) for text in texts]
        for row, tree in enumerate(trees):
            tokens = np.array(tree.tokens)
            for node in range(7):
                expected = next_logits(model, texts[row] + tokens[lineage(tree, node)].tolist())[-1]
                np.testing.assert_allclose(logits[row, node], expected, atol=1e-4)
            grown = texts[row] + tokens[kept[row]].tolist()
            texts[row] = grown[: len(grown) - (rng.random() < 0.3)]
        cache = cache.truncate(jnp.array([len(text) for text in texts]))
    assert max(map(len, texts)) > 8, "the text must outgrow the sliding window"


@pytest.mark.parametrize("size", [5, 128, 5000])
def test_rankings(size):
    rng = np.random.default_rng(size)
    for values in rng.integers(-50, 0, (20, size)).astype(np.float32):  # full of ties
        assert argmax(jnp.array(values)) == values.argmax()
    values = rng.normal(size=(3, size)).astype(np.float32)
    values[0, -3:] += 10
    np.testing.assert_array_equal(argmax(jnp.array(values)), values.argmax(1))
    best, indices = top_k(jnp.array(values), 5)
    np.testing.assert_array_equal(indices, np.argsort(-values)[:, :5])
    np.testing.assert_array_equal(best, -np.sort(-values)[:, :5])


def test_a_ring_keeps_its_newest_entries():
    rng, ring, added = np.random.default_rng(0), Ring.empty(5, jnp.int32(0)), []
    assert not ring.best(jnp.ones(5, bool), 2)[1].any()
    for start in range(1, 100, 8):
        values, wanted = np.arange(start, start + 8), rng.random(8) < rng.choice([0.3, 1])
        ring, added = ring.add(jnp.array(values), jnp.array(wanted)), added + values[wanted].tolist()
        assert sorted(ring.entries[ring.stamps > 0].tolist()) == added[-5:]
        best, merits = ring.best(ring.entries % 3, 2)
        ranked = sorted((value % 3, value) for value in added[-5:] if value % 3)
        assert best[merits > 0].tolist() == [value for _, value in ranked[::-1][:2]]


@pytest.mark.parametrize(("budget", "floor"), [(1, 0.0), (9, 0.0), (30, 0.1)])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_grown_tree_holds_the_likeliest_paths(platform, budget, floor):
    law = np.random.default_rng(0).dirichlet(np.ones(3), 3) * 0.8
    with as_if_on(platform):
        tree = best_first_tree(
            lambda last: (jnp.arange(3), jnp.array(law)[last], jnp.arange(3)), jnp.int32(0), budget, floor
        )
    paths = [path for depth in range(9) for path in np.ndindex((3,) * depth)]
    scores = {path: np.prod([law[a, b] for a, b in itertools.pairwise((0, *path))]) for path in paths}
    expected = [path for path in sorted(paths, key=scores.get, reverse=True)[:budget] if scores[path] > floor]
    assert sorted(guesses(tree).values()) == sorted(expected)
