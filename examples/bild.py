"""BiLD, the Big Little Decoder (Kim et al. 2023, arXiv 2302.07863): a drafter with a model, and its verifier."""

from dataclasses import dataclass

import jax

import pardec


@pardec.verifier("lossy")
def rollback(proposal, logits, row, distance=5.0):
    """Keeps the draft tokens before the first x with -log p(x) > distance, which the target replaces."""

    def is_close(row, logits, token):
        return -jax.nn.log_softmax(row.processed(logits))[token] <= distance

    return pardec.longest_accepted(proposal.tree, logits, row, is_close)


@dataclass(frozen=True)
class Bild(pardec.BatchDrafter):
    """The draft model writes for as long as max q >= fallback, and then falls back on the target."""

    fallback: float = pardec.option(0.6, "The confidence below which the target takes over.", low=0, high=1)
    depth: int = pardec.option(10, "Draft tokens in a row at most.", low=1, high=64)
    verifier: str = "rollback"

    def required_resources(self):
        return (pardec.DraftModel(),)

    def start(self, rows):
        return rows.resources[pardec.DraftModel()].prefill(rows)

    def propose(self, draft_cache, rows, cache):
        draft = rows.resources[pardec.DraftModel()]

        def draft_token(carry, _):
            rows, draft_cache, is_asked = carry
            logits, draft_cache = draft.next_logits(rows, draft_cache, wanted=is_asked)
            token = rows.sample(logits, rows.length)
            confidence = jax.nn.softmax(rows.processed(logits)).max(-1)
            is_confident = is_asked & (confidence >= self.fallback)
            return (rows.with_token(token), draft_cache, is_confident), (token, is_asked, is_confident)

        start = (rows, draft_cache, ~rows.done)
        (_, draft_cache, _), (tokens, asked, confident) = jax.lax.scan(draft_token, start, length=self.depth)
        return pardec.Proposal.chain(tokens.T, valid=confident.T, draft_passes=asked.sum(0)), draft_cache
