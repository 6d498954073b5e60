"""Turns a prompt into a request: its tokens, its source and its limit, checked against the model."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pardec.errors import UsageError, check_range
from pardec.runtime.rules import rule_fields
from pardec.runtime.settings import DEFAULT_NEW_TOKENS, Settings
from pardec.runtime.sources import SourceReader
from pardec.system.notices import Notices
from pardec.text.batching import Request
from pardec.text.messages import to_message
from pardec.text.templates import encode_template
from pardec.text.tokenizer import Prompt, Tokenizer, is_token_ids

if TYPE_CHECKING:
    from pardec.runtime.language_model import LanguageModel


@dataclasses.dataclass(frozen=True)
class RequestMaker:
    model: "LanguageModel"
    source_reader: SourceReader | None
    notices: Notices

    def __call__(self, prompt: Prompt, settings: Settings, index: int, variables: Mapping[str, Any]) -> Request:
        model = self.model
        check_range("index", index, 0, 2**32 - 1, whole=True)
        prompt = _checked_prompt(prompt)
        tokenizer = model.tokenizer.formatted(settings.chat_format.with_variables(variables))
        settings.check_source(model.masking.source)
        tokenize = functools.partial(self._checked_tokens, raw=settings.raw)
        if self.source_reader is None:
            tokens, opens_turn = tokenize(prompt, tokenizer)
            opening = Request(index, tokens, 0, opens_turn=opens_turn)
        else:
            opening = self.source_reader(prompt, tokenizer, settings, tokenize)
            tokens = list(opening.tokens)
        template: list[int] = []
        if settings.template is not None:
            known = (model.tokenizer, model.masking, model.vocab_size, model.end_tokens)
            template = encode_template(settings.template, settings.max_new_tokens, *known)
        if model.masking.kind == "encoder":
            return self._request_to_fill(tokens, settings, index)
        room = model.context - len(tokens)
        sizes = f"The prompt has {len(tokens)} tokens and the model's context is {model.context}"
        if room < 1:
            raise UsageError(f"{sizes}. Shorten the prompt.")
        if (settings.max_new_tokens or 0) > room and not settings.fit_context:
            raise UsageError(
                f"{sizes}. Lower max_new_tokens from {settings.max_new_tokens} to {room}, "
                "or set fit_context to cut it to each prompt's room."
            )
        if len(template) > room:
            raise UsageError(f"{sizes}. Shorten the template from {len(template)} tokens to {room}, or the prompt.")
        limit = min(settings.max_new_tokens or len(template) or self._usual_limit(len(tokens), settings), room)
        trained = model.checkpoint and model.checkpoint.family.trained_context
        if trained and len(tokens) + limit > trained:
            self.notices.warn(f"{model.name} was trained on {trained} tokens at most, and gets worse beyond them.")
        forces_end = "forced_eos_token_id" in rule_fields(model.checkpoint, settings)
        return opening._replace(number=index, max_new_tokens=limit, template=template, forces_end=forces_end)

    def _request_to_fill(self, tokens: list[int], settings: Settings, index: int) -> Request:
        model = self.model
        if not (holes := tokens.count(model.masking.token)):
            mask = model.tokenizer.decode([model.masking.token]).strip()
            raise UsageError(f"This model is an encoder, which fills in a prompt. Write {mask} for each missing token.")
        if len(tokens) > model.context:
            raise UsageError(
                f"The prompt has {len(tokens)} tokens and the model's context is {model.context}. Shorten the prompt."
            )
        if settings.stop or (settings.max_new_tokens or holes) < holes:
            raise UsageError(f"An encoder fills all {holes} masks of the prompt. Leave out stop and max_new_tokens.")
        return Request.to_fill(index, tokens, model.masking.token)

    def _usual_limit(self, prompt_length: int, settings: Settings) -> int:
        model = self.model
        rules = rule_fields(model.checkpoint, settings)
        if "max_length" in rules and "max_new_tokens" not in rules:
            return max(rules["max_length"] - prompt_length, 1)
        return rules.get("max_new_tokens") or DEFAULT_NEW_TOKENS

    def _checked_tokens(self, prompt: Prompt, tokenizer: Tokenizer, raw: bool) -> tuple[list[int], bool]:
        model = self.model
        tokens, opens_turn = self._tokens(prompt, tokenizer, raw)
        if not tokens:
            raise UsageError("The prompt is empty. The model needs at least one token to continue from.")
        if invalid := [token for token in tokens if not 0 <= token < model.vocab_size]:
            raise UsageError(f"The prompt has token {invalid[0]}, but the model's ids are 0 to {model.vocab_size - 1}.")
        return tokens, opens_turn

    def _tokens(self, prompt: Any, tokenizer: Tokenizer, raw: bool) -> tuple[list[int], bool]:
        """Also returns whether the output opens a chat's turn."""
        model = self.model
        if is_token_ids(prompt):
            return [int(token) for token in prompt], tokenizer.templates(raw)
        tokens = tokenizer.encode(prompt, raw)
        if not tokenizer.templates(raw):
            return tokens, False
        tokenizer.check_turns_end(model.end_tokens)
        return tokens, isinstance(prompt, str) or to_message(prompt[-1])["role"] != "assistant"


def _checked_prompt(prompt: Any) -> Prompt:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list | tuple) and (is_token_ids(prompt) or all(isinstance(x, Mapping) for x in prompt)):
        return prompt
    remedy = "Only generate_many takes several prompts."
    if isinstance(prompt, Mapping):
        remedy = "A record's sound, image or settings go in keywords, or in the overrides of generate_many."
    raise UsageError(
        f"A prompt is text, a list of messages with a role and a content, or a list of token ids. {remedy}"
    )
