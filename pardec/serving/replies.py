"""Writes outputs in the form of OpenAI's replies."""

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any

from pardec.runtime.language_model import LanguageModel
from pardec.runtime.results import Generation
from pardec.runtime.scoring import score, score_prompt
from pardec.serving.queries import Query

Json = dict[str, Any]
IMPOSSIBLE = -9999.0  # OpenAI's log-probability in place of minus infinity, which JSON lacks


class Reply:
    """The parts of the answer to one query: its envelope, choices and usage."""

    def __init__(self, model: LanguageModel, query: Query):
        self._model = model
        self._query = query
        self._opened: set[int] = set()
        kind = "chat.completion" + ".chunk" * query.streams if query.is_chat else "text_completion"
        identifier = f"{'chat' * query.is_chat}cmpl-{secrets.token_hex(12)}"
        self.envelope = {"id": identifier, "object": kind, "created": int(time.time()), "model": model.name}

    def choice(self, index: int, text: str, result: Generation | None, logprobs: Json | None) -> Json:
        """Returns a whole choice, or in a stream its next piece."""
        query = self._query
        is_first = index not in self._opened
        self._opened.add(index)
        if query.is_chat:
            role = {"role": "assistant"} if is_first else {}
            content: Json = {"delta" if query.streams else "message": {**role, "content": text}}
        else:
            echo = self._model.tokenizer.decode(query.requests[index].tokens) if query.echoes and is_first else ""
            content = {"text": echo + text}
        choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": result and result.finish_reason}
        if result:
            choice["decoding"] = {
                "strategy": str(query.strategy),
                "guarantee": query.strategy.guarantee,
                "passes": result.passes,
                "acceptance_length": result.tokens_per_pass,
            }
        return choice

    def usage(self, results: Sequence[Generation]) -> Json:
        prompt = sum(request.prompt_tokens for request in self._query.requests if request.number == 0)
        completion = sum(len(result.token_ids) for result in results)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def logprobs(self, index: int, result: Generation) -> Json:
        """Runs the model over the output, and with `echo` over the prompt."""
        request = self._query.requests[index]
        top = self._query.top_logprobs or 0
        scores = [score_prompt(self._model, request, top)] if self._query.echoes else []
        scores.append(score(self._model, request, result.token_ids, top))
        places = [place for s in scores for place in zip(s.token_ids, s.logprobs, s.top_logprobs, strict=True)]
        if self._query.is_chat:
            content = [
                self._entry(token, logprob) | {"top_logprobs": list(itertools.starmap(self._entry, best.items()))}
                for token, logprob, best in places
            ]
            return {"content": content}
        unscored = list(request.tokens[:1]) if self._query.echoes else []
        texts = [self._text(token) for token in (*unscored, *(token for token, _, _ in places))]
        # Of tokens with the same text, the likeliest stays.
        tops = [{self._text(token): max(best[token], IMPOSSIBLE) for token in reversed(best)} for _, _, best in places]
        return {
            "tokens": texts,
            "text_offset": list(itertools.accumulate(map(len, texts[:-1]), initial=0)),
            "token_logprobs": [None] * len(unscored) + [max(logprob, IMPOSSIBLE) for _, logprob, _ in places],
            "top_logprobs": [None] * len(unscored) + tops,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": max(logprob, IMPOSSIBLE), "bytes": None}

    def _text(self, token: int) -> str:
        return self._model.tokenizer.text_within(token)
