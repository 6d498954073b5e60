"""Applies a verifier to each row of a batch, and holds its verdicts to the interface."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from pardec.core import contracts
from pardec.core.row import Row
from pardec.drafting.proposal import Outcome, Proposal
from pardec.drafting.tree import Tree
from pardec.drafting.verifier import Verdict, Verifier
from pardec.errors import UsageError

UNVERIFIED = -1  # in place of the node in a fault: the verifier accepted one that the target did not run


def verify_rows(verifier: Verifier, proposal: Proposal, outcome: Outcome, rows: Row) -> Verdict:
    """Returns a verdict for each row. It refuses samples that were not drawn as the verifier needs them."""
    method = _method_of(verifier)
    if verifier.sampling == "chain" and proposal.distributions is not None and proposal.branches > 1:
        raise UsageError(f"{method} takes a chain, and this tree has {proposal.branches} branches. Use rejection.")
    if verifier.sampling == "independent" and proposal.distributions is not None and proposal.are_distinct:
        raise UsageError(f"{method} takes independent samples, and these siblings are distinct. Use rejection.")

    def verify_row(proposal: Proposal, logits: Array, row: Row) -> Verdict:
        with contracts.blaming(method):
            return checked_verdict(method, verifier(proposal, logits, row), ())

    as_run = dataclasses.replace(proposal, tree=outcome.tree, notes=None)
    return contracts.each_row(verify_row, as_run, outcome.logits, rows)


def checked_verdict(method: str, verdict: Any, shape: tuple[int, ...]) -> Verdict:
    contracts.checked_type(method, verdict, Verdict)
    node = contracts.checked_array(f"{method}: the node", verdict.node, jnp.int32, shape)
    token = contracts.checked_array(f"{method}: the token", verdict.token, jnp.int32, shape)
    return Verdict(node, token)


def with_verdict_fault(fault: Int[Array, " 3"], tree: Tree, verdict: Verdict) -> Int[Array, " 3"]:
    """Returns a row's fault, or if it has none, one for a verdict on a node that the target did not run."""
    was_run = (tree.valid & (jnp.arange(len(tree.valid)) == verdict.node)).any()
    return jnp.where(was_run | (fault[0] != 0), fault, jnp.array([UNVERIFIED, verdict.node, 0]))


def explain_unverified(verifier: Verifier, node: int) -> str:
    method = _method_of(verifier)
    return f"{method} accepted node {node}, which the target did not run. Choose where tree.valid is true."


def _method_of(verifier: Verifier) -> str:
    return verifier.name if verifier.name.endswith(".verify") else f"The verifier {verifier.name}"
