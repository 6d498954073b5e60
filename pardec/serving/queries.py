"""Reads the body of a request to OpenAI's completions or chat endpoint."""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from pardec.core.strategy import Strategy
from pardec.errors import UsageError, check_range, unknown
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.scoring import MOST_TOP_TOKENS
from pardec.runtime.settings import Settings
from pardec.text.batching import Request
from pardec.text.tokenizer import is_token_ids

# No setting that can name a file or a plugin is among these.
SETTINGS = {
    **{name: name for name in ("temperature", "top_p", "min_p", "seed", "stop", "ignore_eos", "regex")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repetition_penalty")},
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
}
SHARED = {*SETTINGS, "model", "strategy", "n", "logprobs", "stream", "stream_options", "response_format", "user"}
FOR_CHATS = {*SHARED, "messages", "top_logprobs", "chat_template_kwargs"}
FOR_COMPLETIONS = {*SHARED, "prompt", "echo"}
TYPES = {
    **dict.fromkeys(("stream", "echo", "ignore_eos"), (bool, "true or false")),
    **dict.fromkeys(("model", "strategy"), (str, "text")),
    **dict.fromkeys(("stream_options", "chat_template_kwargs", "response_format"), (dict, "an object")),
    **dict.fromkeys(("prompt", "stop"), (str | list, "text or a list")),
    "messages": (list, "a list"),
}
MOST_STOPS = 16
LONGEST_STOP = 256


class Query(NamedTuple):
    """What a client asks for, with a request for each choice."""

    requests: list[Request]
    strategy: Strategy
    is_chat: bool
    streams: bool
    streams_usage: bool
    echoes: bool
    top_logprobs: int | None  # None where no log-probabilities are wanted


def read_query(
    body: Mapping[str, Any], is_chat: bool, model: LanguageModel, strategies: Mapping[str, Strategy], most_rows: int
) -> Query:
    """A field that the server would not honour is refused, unless it is empty."""
    body = {name: value for name, value in body.items() if value not in (None, [], {})}
    known = FOR_CHATS if is_chat else FOR_COMPLETIONS
    for name, value in body.items():
        if name not in known:
            raise unknown("field", name[:40], known)
        if name in TYPES and not isinstance(value, TYPES[name][0]):
            raise UsageError(f"{name} must be {TYPES[name][1]}, not {value!r:.40}.")
    if (spelling := body.get("strategy", next(iter(strategies)))) not in strategies:
        raise UsageError(f"This server has no strategy {spelling!r:.60}. Name one of {', '.join(strategies)}.")
    settings = _settings(body, is_chat)
    settings.check_fits(strategies[spelling], model.vocab_size)
    model.sampler(settings)  # a grammar that fails for this model must not fail its whole batch
    prompts = _prompts(body, is_chat)
    samples = body.get("n", 1)
    check_range("n", samples, 1, whole=True)
    if len(prompts) * samples > most_rows:
        raise UsageError(f"This asks for {len(prompts) * samples} choices. Ask for at most {most_rows} at a time.")
    requests = [model.request(prompt, settings)._replace(settings=settings) for prompt in prompts]
    if not is_chat:  # token ids too continue their text
        requests = [request._replace(opens_turn=False) for request in requests]
    top = body.get("logprobs")
    if is_chat or top is False:
        top = body.get("top_logprobs", 0) if top else None
    if top is not None:
        check_range("The number of top logprobs", top, 0, min(MOST_TOP_TOKENS, model.vocab_size), whole=True)
    return Query(
        requests=[request._replace(number=sample) for request in requests for sample in range(samples)],
        strategy=strategies[spelling],
        is_chat=is_chat,
        streams=body.get("stream", False),
        streams_usage=bool(body.get("stream_options", {}).get("include_usage")),
        echoes=body.get("echo", False),
        top_logprobs=top,
    )


def _settings(body: Mapping[str, Any], is_chat: bool) -> Settings:
    usual: dict[str, Any] = {"temperature": 1.0, "seed": secrets.randbits(32)}
    given = usual | {SETTINGS[name]: value for name, value in body.items() if name in SETTINGS}
    given["json_schema"] = _schema(body.get("response_format", {"type": "text"}))
    settings = Settings(**given, raw=not is_chat, template_kwargs=body.get("chat_template_kwargs"))
    if len(settings.stop) > MOST_STOPS or any(len(stop) > LONGEST_STOP for stop in settings.stop):
        raise UsageError(f"stop has too much. Give at most {MOST_STOPS} texts of {LONGEST_STOP} characters.")
    return settings


def _schema(response_format: Mapping[str, Any]) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise UsageError("response_format must have the type text or json_object, or json_schema with an object as schema.")


def _prompts(body: Mapping[str, Any], is_chat: bool) -> list[Any]:
    name = "messages" if is_chat else "prompt"
    if (given := body.get(name)) is None:
        raise UsageError(f"The request has no {name}. Add that field.")
    if is_chat:
        if not all(isinstance(message, dict) for message in given):
            raise UsageError("Each of messages must be an object with a role and a content.")
        return [given]
    prompts = [given] if isinstance(given, str) or is_token_ids(given) else given
    if not all(isinstance(each, str) or (isinstance(each, list) and is_token_ids(each)) for each in prompts):
        raise UsageError("prompt must be text, token ids, or a list of either.")
    return prompts
