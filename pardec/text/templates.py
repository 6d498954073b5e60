"""A template: the known tokens and masks that a canvas starts with."""

from collections.abc import Sequence
from typing import Any

from pardec.core.row import HOLE
from pardec.errors import UsageError
from pardec.models.masking import Masking
from pardec.text.tokenizer import Tokenizer, is_token_ids

Template = str | Sequence[int]


def checked_template(given: Any) -> Template:
    """Returns a template as text or as a tuple of Python integers, which JSON can store."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not (isinstance(given, str) or (isinstance(given, list | tuple) and is_token_ids(given))):
        raise UsageError(f"A template is text or a list of token ids, not {given!r:.60}.")
    if not given:
        raise UsageError("The template is empty. Give it tokens and masks, or leave it out.")
    return given if isinstance(given, str) else tuple(map(int, given))


def encode_template(
    template: Template,
    max_new_tokens: int | None,
    tokenizer: Tokenizer,
    masking: Masking,
    vocab_size: int,
    end_tokens: Sequence[int],
) -> list[int]:
    """Returns the whole canvas, with HOLE for each mask. Masks fill it up to `max_new_tokens`, if that is given."""
    if masking.kind == "autoregressive":
        raise UsageError("An autoregressive model has no masks to fill in a template. Leave out template.")
    if masking.kind == "encoder":
        raise UsageError("An encoder's prompt is its template. Write the masks there, and leave out template.")
    tokens = tokenizer.encode_bare(template) if isinstance(template, str) else template
    canvas = [HOLE if token == masking.token else token for token in tokens]
    if invalid := [token for token in canvas if token != HOLE and not 0 <= token < vocab_size]:
        raise UsageError(f"The template has token {invalid[0]}, but the model's ids are 0 to {vocab_size - 1}.")

    size = max_new_tokens or len(canvas)
    if size < len(canvas):
        raise UsageError(f"The template has {len(canvas)} tokens. Raise max_new_tokens from {size}, or leave it out.")
    canvas += [HOLE] * (size - len(canvas))

    end = next((place for place, token in enumerate(canvas) if token != HOLE and token in end_tokens), size)
    if any(token != HOLE and token not in end_tokens for token in canvas[end:]):
        raise UsageError(f"The template goes on after the end token {canvas[end]}, where the output stops. Remove it.")
    if HOLE not in canvas[:end]:
        piece = tokenizer.piece(masking.token) if isinstance(template, str) else None
        mask = piece or f"the token id {masking.token}"
        raise UsageError(f"The template leaves the model nothing to write. Put {mask} for each missing token.")
    return canvas
