"""Compares the logits behind each kept token with those of one causal pass without a cache.

Positions and masks are compared exactly, so that rounding neither hides a fault in them nor passes for one. What the KV
cache holds shows only in the logits.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pardec.core.strategy import Strategy
from pardec.evaluation.checker.cases import BASELINE, Case, Failed, Skipped, cases_of
from pardec.evaluation.checker.subjects import Subject, Subjects
from pardec.evaluation.checker.watching import EMBEDDED, History, Node, watch
from pardec.evaluation.margins import lm_head, uncached_hidden
from pardec.runtime.language_model import LanguageModel

# What rounding may change, as a share of the distance from the median logit to the largest.
FLOAT32_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 0.05
ROUNDING_MARGIN = 4  # a strategy's logits may differ by this many times as much as the baseline's
ALMOST_GREEDY = 1e-4  # a temperature, which needs no program of its own
FORBIDDEN = -1e8  # a model may rule tokens out with any logit below this


class Comparison(NamedTuple):
    """How the logits behind one kept token differ from those of the pass without a cache."""

    position: int  # of the token, in the output
    node: Node | None  # whose logits they are
    error: float  # the largest difference in a logit
    logprob_error: float  # that in the token's log-probability, if the strategy reports one
    scale: float  # the distance from the median logit to the largest
    tolerance: float  # the difference that the model's precision explains
    layout_fault: str | None  # what is wrong with the node's position or mask, or with the cache's length

    def fault(self, rounding: float = 0.0) -> str | None:
        """Returns the cause, if it is wrong. `rounding` is a further share of `scale` that is known to be harmless."""
        tolerance = max(self.tolerance, rounding * self.scale)
        if self.layout_fault or self.node is None:
            return self.layout_fault
        if not self.error <= tolerance:  # NaN too
            embeddings = " or wrong embeddings" if EMBEDDED in self.node.sees else ""
            return (
                f"wrong cache commit{embeddings}: position and mask are right, so the KV cache does not hold the text\n"
                "Commit the root and the accepted tokens, in order, and no rejected one."
            )
        if not self.logprob_error <= 2 * tolerance:
            return (
                f"wrong logprobs: the logits are right, but Step.logprobs is off by {self.logprob_error:.3g}\n"
                "Read it at the node before the token, before processors and temperature."
            )
        return None


def kept_logits(strategy: Strategy, subjects: Subjects) -> str:
    """The logits behind each kept token are those of a causal pass without a cache, whatever the guarantee."""
    if subjects[0].is_unmasked_by(strategy) or not subjects[0].model.masking.is_causal:
        raise Skipped("a strategy that unmasks is not causal")
    if not strategy.has_causal_logits:
        raise Skipped("it says that its logits are not the causal model's")
    compared = []
    for subject in reversed(subjects):  # the random model first, on which a fault changes the logits most
        rounding = None
        for case, comparison in _comparisons(strategy, subject):
            if comparison.fault() and rounding is None:
                rounding = _rounding(subject)
            if fault := comparison.fault(ROUNDING_MARGIN * (rounding or 0)):
                raise Failed(f"{fault}\n{case}\n{_difference_in_logits(comparison, rounding or 0)}")
            compared.append(comparison)
    if not compared:
        raise Skipped("the target was run before none of the kept tokens")
    drafted = sum(len(each.node.sees) > 1 for each in compared if each.node)
    return (
        f"the logits behind {len(compared)} tokens, {drafted} of them after a draft token, are within "
        f"{max(each.error for each in compared):.2g} of a pass without a cache"
    )


def _comparisons(strategy: Strategy, subject: Subject) -> Iterator[tuple[Case, Comparison]]:
    for sampled in sorted(cases_of([subject], [1]), key=lambda case: len(case.prompt)):
        for case in (sampled.but(temperature=ALMOST_GREEDY), sampled):
            for comparison in compare_logits(subject.model, watch(strategy, case)):
                yield case, comparison


def _rounding(subject: Subject) -> float:
    """Returns by how much the baseline's own logits differ, as a share of their scale."""
    share = float(np.max([each.error / each.scale for _, each in _comparisons(BASELINE, subject)]))
    if not share <= HALF_PRECISION_TOLERANCE:
        raise Failed(
            f"the fault is the model's: under autoregressive too, its logits with a KV cache and without differ by "
            f"{share:.0%} of their scale\nIt must heed the positions and the mask that it is given."
        )
    return share


def _difference_in_logits(comparison: Comparison, rounding: float) -> str:
    where = f"at output position {comparison.position}"
    if comparison.node is None:
        return where
    return (
        f"{where}, from step {comparison.node.step + 1}, a logit is {comparison.error:.3g} off that of a pass without "
        f"a cache; rounding gives autoregressive up to {rounding * comparison.scale:.2g}"
    )


def compare_logits(model: LanguageModel, history: History) -> Iterator[Comparison]:
    """Yields a comparison for each token of the output, but for last ones that the target has not been run before."""
    first = history.roots[0]
    expected_hidden = uncached_hidden(model, history.text, history.source)
    found_hidden = np.array(expected_hidden, np.float32)
    at_position = collections.defaultdict(list)
    for node in history.nodes:
        at_position[node.position].append(node)

    chosen: dict[int, tuple[Node | None, str | None]] = {}
    for index in range(first, len(history.text) - 1):
        if right := [node for node in at_position[index] if history.sees_text_up_to(index, node)]:
            distances = [np.nan_to_num(node.hidden) - np.nan_to_num(found_hidden[index]) for node in right]
            chosen[index] = right[np.abs(distances).max(1).argmin()], None
        elif (suspect := _suspect(history, index)) or index < history.cached[-1]:
            chosen[index] = suspect, _layout_fault(history, index, suspect)
    for index, (behind, _) in chosen.items():
        if behind is not None:
            found_hidden[index] = behind.hidden

    expected_logits = lm_head(model, expected_hidden)
    found_logits = lm_head(model, found_hidden.astype(expected_hidden.dtype))
    is_half = model.kernels.dtype != "float32" or _fits_half_precision(expected_logits)
    for index, (behind, layout_fault) in chosen.items():
        allowed = ~(expected_logits[index] <= FORBIDDEN)
        expected = expected_logits[index, allowed]
        scale = float(expected.max() - np.median(expected)) or 1.0
        logprob = expected_logits[index, history.text[index + 1]] - np.logaddexp.reduce(expected, dtype=np.float64)
        yield Comparison(
            position=index - first,
            node=behind,
            error=float(np.abs(found_logits[index, allowed] - expected).max()),
            logprob_error=float(abs(history.logprobs.get(index + 1, logprob) - logprob)),
            scale=scale,
            tolerance=scale * (HALF_PRECISION_TOLERANCE if is_half else FLOAT32_TOLERANCE),
            layout_fault=layout_fault,
        )


def _fits_half_precision(logits: Float[np.ndarray, "T V"]) -> bool:
    """Returns whether the last 13 bits are all 0, as from a user's model that computes in bfloat16 or float16."""
    return not (logits.view(np.uint32) % 2**13).any()


def _suspect(history: History, index: int) -> Node | None:
    """Returns the node that was most likely meant to be the token at `index`, where none is right."""
    step = history.step_after(index)

    def likeness(node: Node) -> tuple[bool, bool, bool]:
        return history.sees_text_up_to(index, node), node.position == index, node.step == step

    same = (node for node in history.nodes if node.step >= step and node.token in (history.text[index], EMBEDDED))
    best = max(same, key=likeness, default=None)
    return best if best and any(likeness(best)) else None


def _layout_fault(history: History, index: int, node: Node | None) -> str:
    if node is None:
        return (
            f"wrong cache commit: the KV cache covers token {history.text[index]} at position {index}, "
            "which the target was never run on\nKeep only draft tokens that the pass held."
        )
    where = f"token {node.token} in slot {node.slot}" if node.token != EMBEDDED else f"slot {node.slot}"
    wrong_position = f"{where} was given position {node.position}, and stands at {index}"
    if history.sees_text_up_to(index, node):
        return f"wrong position: {wrong_position}\nThe root's position is row.length - 1. Each depth adds 1."
    cached = history.cached[node.step]
    root = history.roots[node.step]
    if cached != root:
        return (
            f"wrong cache commit: the KV cache held {cached} tokens, and the text before the root has {root}\n"
            "Commit the root and the accepted tokens, and no rejected one."
        )
    wrong_mask = f"{where} sees the tokens {node.sees} of its pass, and not {history.text[node.cached : index + 1]}"
    remedy = "A token sees itself and its ancestors, and no sibling or later token."
    if node.position == index:
        return f"wrong mask: {wrong_mask}\n{remedy}"
    return f"wrong mask and position: {wrong_mask}\n{wrong_position}\n{remedy}"
