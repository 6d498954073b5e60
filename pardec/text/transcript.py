"""Turns a growing output into text that is safe to stream, and finds stop strings in it."""

from collections.abc import Sequence

from pardec.text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
CONTEXT_TOKENS = 4


class Transcript:
    """Give it `context` when the output continues those tokens, so that a leading space is not lost."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], context: Sequence[int] = ()):
        self._tokenizer = tokenizer
        self._stops = stops
        # A token's text depends on its neighbour, so the unsettled tokens are decoded after the last settled ones.
        self._context = _whole_characters(tokenizer, context)
        self._unsettled: list[int] = []
        self._settled = ""
        self._released = 0
        self.text = ""
        self.stopped = False

    def add(self, token: int) -> None:
        self._unsettled.append(token)
        before = len(self._tokenizer.decode(self._context))
        tail = self._tokenizer.decode(self._context + self._unsettled)[before:]
        self.text = self._settled + tail
        whole = self._settled + tail.rstrip(INCOMPLETE)
        found = [whole.find(stop, max(0, len(self._settled) - len(stop))) for stop in self._stops]
        if any(start >= 0 for start in found):
            self.text = whole[: min(start for start in found if start >= 0)]
            self.stopped = True
        elif tail and not tail.endswith(INCOMPLETE):
            self._settled = self.text
            self._context = self._unsettled
            self._unsettled = []

    def release(self, finished: bool) -> str:
        """Returns the new text, less any end that may be half a character or the start of a stop string."""
        end = len(self.text)
        if not finished:
            starts = (
                size for stop in self._stops for size in range(1, len(stop)) if self._settled.endswith(stop[:size])
            )
            end = len(self._settled) - max(starts, default=0)
        piece = self.text[self._released : end]
        self._released = end
        return piece


def _whole_characters(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[int]:
    """Returns a few of the last tokens that neither begin nor end within a character, which may take four of them."""
    ends = range(len(tokens), max(len(tokens) - CONTEXT_TOKENS, 0), -1)
    sizes = range(CONTEXT_TOKENS, 2 * CONTEXT_TOKENS)
    stretches = (list(tokens[max(end - size, 0) : end]) for end in ends for size in sizes)
    return next((stretch for stretch in stretches if INCOMPLETE not in tokenizer.decode(stretch)), [])
