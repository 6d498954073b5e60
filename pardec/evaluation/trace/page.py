"""Turns traced generations into one self-contained HTML page."""

import dataclasses
import html
import itertools
import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pardec.core.recording import Call, NodeScores
from pardec.core.row import HOLE
from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.models.masking import Masking
from pardec.runtime.following import Watch
from pardec.runtime.language_model import LanguageModel, require_model
from pardec.runtime.results import Generation
from pardec.runtime.settings import Settings
from pardec.system.storage import write_whole
from pardec.text.batching import Request
from pardec.text.prompts import digits
from pardec.text.tokenizer import Prompt, Tokenizer
from pardec.text.transcript import Transcript
from pardec.unmasking.canvas import Canvas

FORMAT_VERSION = 1
MAX_PROMPTS = 20  # on one page


class Traced(NamedTuple):
    """One generation of a page, with its passes."""

    title: str
    strategy: Strategy
    request: Request
    result: Generation


@dataclasses.dataclass(frozen=True)
class Trace:
    """A page that shows one generation pass by pass. It displays itself in a notebook.

    Attributes:
        result: The generation.
        html: The page, which needs no other file and no network.
    """

    result: Generation
    html: str = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page to `path`, as one HTML file."""
        save_page(self.html, path)

    def _repr_html_(self) -> str:
        style = "width:100%;height:900px;border:0"
        sandbox = "allow-scripts allow-downloads"
        return f'<div><iframe sandbox="{sandbox}" style="{style}" srcdoc="{html.escape(self.html)}"></iframe></div>'


def trace(
    model: LanguageModel,
    prompt: Prompt = "",
    strategy: Strategy | str | None = None,
    *,
    index: int = 0,
    **settings: Any,
) -> Trace:
    """Decodes one prompt as `model.generate` does, and records every pass.

    Args:
        model: What `load` or `wrap` returns.
        prompt: Text, a list of chat messages or a list of token ids.
        strategy: A strategy or its spelling. By default it is the usual one for the model.
        index: The prompt's index, which with the seed decides its samples.
        **settings: The settings of `LanguageModel.generate`.

    Returns:
        The page and the generation.

    Example:
        >>> pardec.trace(model, "Count to ten.", "jacobi", max_new_tokens=32).save("trace.html")
    """
    require_model(model)
    checked = Settings.of(settings)
    strategy = model.strategy(strategy, checked)
    traced = trace_request(model, model.request(prompt, checked, index), strategy, checked)
    return Trace(traced.result, render_page(model, [traced]))


def trace_request(model: LanguageModel, request: Request, strategy: Strategy, settings: Settings) -> Traced:
    """Decodes a request one pass at a time."""
    *_, last = model.run([request], strategy, settings, watch=Watch(trace=True))
    assert last.result is not None
    return Traced(strategy.name, strategy, request, last.result)


def render_page(model: LanguageModel, rows: Sequence[Traced]) -> str:
    """Returns the HTML page, with its style, script and data inlined."""
    data = {
        "format_version": FORMAT_VERSION,
        "runs": [_describe_run(model.tokenizer, model.masking, row) for row in rows],
    }
    files = resources.files(__package__)
    page = files.joinpath("page.html").read_text("utf-8")
    for name in ("page.css", "page.js"):
        page = page.replace(f"/*{name}*/", files.joinpath(name).read_text("utf-8"))
    # Last, and without a literal <, so that no text of a user or a model is ever read as markup.
    return page.replace("/*data*/", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))


def save_page(page: str, path: str | os.PathLike[str]) -> None:
    """Writes a page to a file."""
    try:
        target = Path(path).expanduser()
        write_whole(target.resolve() if target.is_file() else target, page.encode())
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Name a file in a writable folder with room."
        ) from None


def _describe_run(tokenizer: Tokenizer, masking: Masking, row: Traced) -> dict[str, Any]:
    """Returns what the page's script needs to draw one generation."""
    result = row.result
    prompt = list(row.request.tokens)
    if (at := row.request.language_at) is not None:
        prompt[at] = tokenizer.vocabulary()[f"<|{result.language}|>"]
    tokens, token_passes = _tokens_and_passes(row.request, result)
    text = [*prompt, *tokens]
    transcript = Transcript(tokenizer, (), prompt)
    pieces = []
    for count, token in enumerate(tokens, 1):
        transcript.add(token)
        pieces.append(transcript.release(finished=count == len(tokens)))

    calls = (result.calls or [])[: result.passes]
    known = np.searchsorted(result.token_passes, np.arange(len(calls)) + 1, "right") + len(prompt)
    passes = [_describe_pass(call, text[:length], len(prompt)) for call, length in zip(calls, known, strict=True)]
    shown = {*text[max(len(prompt) - 1, 0) :], *(token for described in passes for token in described["tokens"])}
    unmasks = result.unmask_passes is not None
    for index, described in enumerate(passes if unmasks else ()):
        if result.canvases:
            described |= _describe_canvas(result.canvases[index], len(prompt), len(tokens))
        else:
            described |= _infer_canvas(tokens, token_passes, index + 1)
        shown |= {*described["canvas"], *(before for _, before in described["changes"])}
    is_digit = digits.asked_for(tokenizer.decode(prompt)) is not None
    return {
        **({"picture": _describe_picture(tokenizer)} if is_digit else {}),
        "title": row.title,
        "name": row.strategy.name,
        "strategy": str(row.strategy),
        "guarantee": row.strategy.guarantee,
        "prompt": tokenizer.decode([*row.request.source_tokens, *_without_repeats(prompt, masking.image_token)]),
        "unmasks": unmasks,
        "tokens": tokens,
        "pieces": pieces,
        "token_passes": token_passes,
        "passes": passes,
        "labels": {
            token: "\N{WHITE SQUARE}" if token == masking.token >= 0 else _label(tokenizer, token) for token in shown
        },
    }


def _describe_picture(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the size of a square picture, and the darkness of each token that is a pixel."""
    ids = tokenizer.vocabulary()
    shades = {ids[level]: int(level) / int(digits.LEVELS[-1]) for level in digits.LEVELS if level in ids}
    return {"width": digits.WIDTH, "shades": shades}


def _without_repeats(tokens: Sequence[int], image_token: int) -> list[int]:
    return [
        token
        for before, token in itertools.pairwise([None, *tokens])
        if token is not None and not before == token == image_token
    ]


def _tokens_and_passes(request: Request, result: Generation) -> tuple[list[int], list[int]]:
    """Returns all tokens after `request.tokens`, and the pass that decided each, which is 0 for a given one."""
    token_passes = result.unmask_passes or result.token_passes
    if not request.fills_prompt:
        return result.token_ids, token_passes
    written = zip(result.token_ids, token_passes, strict=True)
    filled = [next(written) if token == HOLE else (token, 0) for token in request.template]
    return [token for token, _ in filled], [number for _, number in filled]


def _describe_canvas(canvas: Canvas, start: int, length: int) -> dict[str, Any]:
    """Returns `length` tokens from `start` on as a pass left them, and [position, token before] for its changes."""
    shown = slice(start, start + length)
    changed = np.flatnonzero(canvas.changed_in[shown] == canvas.passes)
    return {
        "canvas": canvas.tokens[shown].tolist(),
        "changes": np.column_stack([changed, canvas.previous[shown][changed]]).tolist(),
        "confidences": _rounded(np.exp(canvas.logprobs[shown][changed])),
    }


def _infer_canvas(tokens: Sequence[int], token_passes: Sequence[int], number: int) -> dict[str, Any]:
    """Returns the same for a strategy without a `Canvas`, whose tokens are final once they are unmasked."""
    return {
        "canvas": [token if decided <= number else HOLE for token, decided in zip(tokens, token_passes, strict=True)],
        "changes": [[position, HOLE] for position, decided in enumerate(token_passes) if decided == number],
    }


def _label(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.text_within(token) if token >= 0 else "(embedding)"


def _describe_pass(call: Call, text: Sequence[int], prompt_length: int) -> dict[str, Any]:
    """Returns the tree of a pass. It follows from tokens, positions and mask, so it works for any strategy."""
    live = np.flatnonzero(np.diagonal(call.mask))
    tokens = np.array(call.tokens)[live]
    positions = np.array(call.positions)[live]
    mask = np.array(call.mask)[live][:, live]
    # A node's parent is the nearest one before it that it sees.
    earlier = mask & (positions < positions[:, None])
    parents = np.where(earlier.any(1), np.where(earlier, positions, -1).argmax(1), -1)
    is_right = np.array(
        [0 <= at < len(text) - 1 and text[at] == token for token, at in zip(tokens, positions, strict=True)]
    )
    matches = ~(mask & ~is_right).any(1)
    # Of equal siblings, only the one on the longest path is kept.
    accepted = mask[np.where(matches, positions, -1).argmax()] & matches
    rows = [np.packbits(seen).tobytes().hex() for seen in mask]
    return {
        "tokens": tokens.tolist(),
        "positions": (positions - prompt_length).tolist(),
        "parents": parents.tolist(),
        "accepted": accepted.astype(int).tolist(),
        # A row like the one above it is left empty, or a wide canvas would take megabytes.
        "mask": [bits if bits != above else "" for above, bits in itertools.pairwise(["", *rows])],
        **({} if call.scores is None else _describe_scores(call.scores, live)),
    }


def _describe_scores(scores: NodeScores, live: np.ndarray) -> dict[str, Any]:
    nodes = live[live < len(scores.draft)]  # the others are probes
    return {
        "scores": _rounded(scores.draft[nodes]),
        "probabilities": _rounded(scores.target[nodes]),
        "gained": _rounded(scores.gained),
    }


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.3g}") for value in np.nan_to_num(np.asarray(values, np.float32))]
