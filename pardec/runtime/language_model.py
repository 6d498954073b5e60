"""A model with its tokenizer, which generates and streams."""

import collections
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from pardec.core.model import Model
from pardec.core.sampling import Sampler
from pardec.core.strategy import Strategy
from pardec.errors import UsageError, check_range, plain_out_of_memory
from pardec.kernels.mesh import padded_batch
from pardec.kernels.xla import Kernels
from pardec.models.checkpoint import Checkpoint
from pardec.models.masking import Masking
from pardec.models.wrapped.uncached import Uncached
from pardec.runtime.batcher import Batcher
from pardec.runtime.chunks import by_chunk
from pardec.runtime.drafts import Location, Stored, missing_draft
from pardec.runtime.following import QUIET, STREAMING, Watch
from pardec.runtime.prefixes import Prefix, PrefixStore
from pardec.runtime.programs import Engine, Legacies
from pardec.runtime.registry import parse_strategy, usual_strategy
from pardec.runtime.requests import RequestMaker
from pardec.runtime.resources import required_drafts
from pardec.runtime.results import Generation, Piece
from pardec.runtime.rules import checkpoint_rules, rule_fields
from pardec.runtime.runner import Run
from pardec.runtime.scoring import Score, score, score_prompt
from pardec.runtime.settings import LISTS, Settings
from pardec.runtime.sources import SourceReader
from pardec.runtime.tables import WARMING, TableWriter
from pardec.system.forks import refuse_fork
from pardec.system.notices import Notices
from pardec.text.batching import SMALLEST_BUCKET, SMALLEST_CANVAS, Form, Request, bucket, make_batch
from pardec.text.prompts.records import Conversation
from pardec.text.tokenizer import Prompt, Tokenizer, is_token_ids


class Stream(Iterator[str]):
    """Pieces of text as they are decoded. Once they run out, `result` holds the whole generation."""

    def __init__(self, pieces: Iterator[Piece]):
        self._pieces = pieces
        self.result: Generation | None = None

    def __next__(self) -> str:
        for piece in self._pieces:
            self.result = piece.result
            if piece.text:
                return piece.text
        if self.result is None:
            raise UsageError("This stream was interrupted before its end. Call stream again.")
        raise StopIteration


class LanguageModel:
    """A model with its tokenizer; get one from `load` or `wrap`.

    A prompt is text, a list of chat messages or a list of token ids. A strategy is an instance, or its
    command-line spelling; by default the usual one for this model and its drafts.
    `settings` are the fields of `Settings`.
    """

    def __init__(
        self,
        build: Callable[[], Model],
        tokenizer: Tokenizer,
        *,
        vocab_size: int,
        context: int,
        end_tokens: Sequence[int],
        name: str = "",
        base: str | None = None,
        revision: str | None = None,
        kernels: Kernels | None = None,
        heads: Mapping[str, Stored] | None = None,
        masking: Masking | None = None,
        backend: Mapping[str, Any] | None = None,
        checkpoint: Checkpoint | None = None,
        reload: Callable[[], "LanguageModel"] | None = None,
    ):
        self._build = build
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self.base = base  # the model that this one was tuned from, and is judged by
        self.masking = masking or Masking()
        self.backend = dict(backend or {})  # as given to `load`, for the models that are compared with this one
        self.kernels = kernels or Kernels()
        self.heads = dict(heads or {})
        self.vocab_size = vocab_size
        self.context = context
        self.end_tokens = tuple(end_tokens)
        self.checkpoint = checkpoint
        self._source_reader = SourceReader.of(checkpoint)
        self._reload = reload
        self._notices = Notices(__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is spawned with this model loads it anew."""
        if self._reload is None:
            raise UsageError("A wrapped model cannot be sent to another process. Call pardec.wrap in that process.")
        return self._reload, (), {"end_tokens": self.end_tokens}

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    @functools.cached_property
    def engine(self) -> Engine:
        """Reads the weights at first use."""
        refuse_fork()
        with plain_out_of_memory():
            target = self._build()
            heads = {kind: head.build(self.kernels) for kind, head in self.heads.items()}
        return Engine(target, self.vocab_size, heads, self.masking, self.tokenizer)

    @property
    def params(self) -> Any:
        """The tree of parameters, as `pardec.generate` takes it."""
        return self.engine.model.params

    def strategy(self, spec: Strategy | str | None = None, settings: Settings | None = None) -> Strategy:
        """The named strategy, once it is known to suit this model and any `settings`, and to have its drafts."""
        strategy = parse_strategy(usual_strategy(self.masking, self.heads) if spec is None else spec)
        strategy.check_model(self.masking)
        if settings is not None:
            settings.check_fits(strategy, self.vocab_size)
        for kind in required_drafts(strategy):
            if kind not in self.heads:
                raise missing_draft(strategy.name, kind, self.heads)
        return strategy

    def with_end_tokens(self, end_tokens: Sequence[int]) -> Self:
        """The same weights and programs, ending at other tokens."""
        other = copy.copy(self)
        other.engine = self.engine
        other.end_tokens = tuple(end_tokens)
        return other

    def generate(
        self, prompt: Prompt = "", strategy: Strategy | str | None = None, *, index: int = 0, **settings: Any
    ) -> Generation:
        """Decodes one prompt. Samples depend on the seed and `index`, so a row of a batch can be rerun alone."""
        return next(self.generate_many([prompt], strategy, index=index, **settings))

    def stream(
        self, prompt: Prompt = "", strategy: Strategy | str | None = None, *, index: int = 0, **settings: Any
    ) -> Stream:
        """Like `generate`, and yields the text as it comes."""
        checked = Settings.of(settings)
        strategy = self.strategy(strategy, checked)
        return Stream(self.run([self.request(prompt, checked, index)], strategy, checked, watch=STREAMING))

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        strategy: Strategy | str | None = None,
        *,
        batch_size: int = 1,
        index: int = 0,
        overrides: Iterable[Mapping[str, Any]] = (),
        num_samples: int = 1,
        **settings: Any,
    ) -> Iterator[Generation]:
        """Yields the results in input order as they are ready. As rows of the batch finish, later prompts join it.

        `index` is that of the first prompt. `overrides` holds for each prompt the settings that it changes.
        `num_samples` gives the results of repeating each prompt that often, from one prefill.
        """
        if isinstance(prompts, str):
            raise UsageError("generate_many takes a list of prompts. For one prompt, call generate.")
        check_range("batch_size", batch_size, 1, whole=True)
        check_range("num_samples", num_samples, 1, whole=True)
        checked = Settings.of(settings)
        settings |= {name: getattr(checked, name) for name in LISTS}

        def request(number: int, prompt: Prompt, changes: Any) -> Request:
            if not isinstance(changes, Mapping):
                raise UsageError(f"overrides needs a dict of settings for each prompt, not {changes!r:.40}.")
            own = Settings.of({**settings, **changes}) if changes else checked
            return self.request(prompt, own, number)._replace(settings=own)

        requests = map(request, itertools.count(index), prompts, itertools.chain(overrides, itertools.repeat({})))
        pieces = self.run(requests, self.strategy(strategy, checked), checked, batch_size, num_samples=num_samples)
        return _in_order(pieces, index * num_samples)

    def score(
        self, prompt: Prompt, completion: str | Sequence[int] | None = None, *, top_logprobs: int = 0, **settings: Any
    ) -> Score:
        """Returns the log-probabilities of a completion's tokens, or without one those of the prompt after its first.

        A text is tokenised apart from the prompt, and gets no end token.
        """
        request = self.request(prompt, Settings.of(settings | {"max_new_tokens": 1}))
        if completion is None:
            return score_prompt(self, request, top_logprobs)
        tokens: Any = self.tokenizer.encode_bare(completion) if isinstance(completion, str) else completion
        tokens = list(tokens) if isinstance(tokens, Iterator) else tokens
        are_ids = isinstance(tokens, Iterable) and is_token_ids(tokens)
        if not (are_ids and all(0 <= token < self.vocab_size for token in tokens)):
            raise UsageError(f"A completion is text, or token ids from 0 to {self.vocab_size - 1}, not {tokens!r:.60}.")
        return score(self, request, list(map(int, tokens)), top_logprobs)

    def save_table(self, path: Location, prompts: Iterable[Prompt], *, batch_size: int = 1, **settings: Any) -> int:
        """Decodes the prompts, saves a table for the option `warm` of `recycling` and `auto`, and returns its size."""
        checked = Settings.of(settings)
        table = TableWriter(self.tokenizer)
        if not (requests := [self.request(prompt, checked, number) for number, prompt in enumerate(prompts)]):
            raise UsageError("A table is warmed on prompts. Give at least one.")
        collections.deque(self.run(requests, self.strategy(WARMING), checked, batch_size, table=table), 0)
        return table.save(path)

    def request(
        self, prompt: Prompt, settings: Settings, index: int = 0, variables: Mapping[str, Any] | None = None
    ) -> Request:
        """Tokenises a prompt and checks that it fits, without touching the weights.

        `variables` are the prompt's own for the chat template.
        """
        return RequestMaker(self, self._source_reader, self._notices)(prompt, settings, index, variables or {})

    def request_of(
        self, conversation: Conversation, settings: Settings, index: int = 0, answers: Sequence[str] = ()
    ) -> Request:
        """Like `request`, for the turn of a record that follows `answers`, with the record's own sound or images."""
        conversation = conversation.as_read_by(self.masking.source, self._notices)
        settings = dataclasses.replace(settings, **conversation.media) if conversation.media else settings
        return self.request(conversation.prompt(answers), settings, index, conversation.variables)

    def blank_request(self, tokens: Sequence[int], max_new_tokens: int) -> Request:
        """Returns a request for timing, with a blank source if the decoder needs one."""
        encoder = self.checkpoint.config.encoder if self.checkpoint and self.masking.is_encoder_decoder else None
        return Request(0, tokens, max_new_tokens, source=None if encoder is None else encoder.blank())

    def sampler(self, settings: Settings) -> Sampler:
        """Returns the settings' sampler, with the checkpoint's rules and any grammar among its processors."""
        rules = checkpoint_rules(rule_fields(self.checkpoint, settings), settings, self.end_tokens)
        if settings.grammar:
            if self.kernels.mesh is not None:
                raise UsageError("A grammar is parsed on the host, for one device. Leave out the mesh.")
            rules.append(settings.grammar.processor(self.tokenizer, self.vocab_size, self.end_tokens))
        return settings.sampler(rules)

    def run(
        self,
        requests: Iterable[Request],
        strategy: Strategy,
        settings: Settings,
        batch_size: int = 1,
        watch: Watch = QUIET,
        padded: bool = False,
        table: TableWriter | None = None,
        prefixes: PrefixStore | None = None,
        num_samples: int = 1,
        legacies: Legacies | None = None,
    ) -> Iterator[Piece]:
        """Yields every row's text as it comes; see `Batcher`. With samples, `batch_size` 1 stands for all of them."""
        if num_samples > 1:
            batch_size = num_samples if batch_size == 1 else min(batch_size, num_samples)
            requests = (sample for request in requests for sample in request.samples(num_samples))
        forks = num_samples > 1 and self.masking.source is None
        batcher = Batcher(self, strategy, settings, batch_size, watch, padded, table, prefixes, legacies, forks)
        return by_chunk(batcher.run, requests, watch.trace)

    def begin(self, requests: Sequence[Request], size: int, strategy: Strategy, settings: Settings) -> Run:
        """One batch of `size` rows, or the next size that divides over the mesh, with its prompts read."""
        return self.start(requests, size, strategy, settings, self.form_of(requests, strategy, settings))

    def start(
        self,
        requests: Sequence[Request],
        size: int,
        strategy: Strategy,
        settings: Settings,
        form: Form,
        known: Sequence[Prefix | None] = (),
        legacies: Legacies | None = None,
        is_planned: bool = False,
    ) -> Run:
        """Like `begin`, in a form that may be wider than these requests need; see `Run` for the other arguments."""
        refuse_fork()
        self.strategy(strategy, settings)
        if self.masking.is_encoder_decoder and any(row.source is None for row in requests):
            raise UsageError("An encoder-decoder's request needs a source. Make it with model.request.")
        options: dict[str, Any] = {"seed": settings.seed, "sampler": form.sampler, "logprobs": form.logprobs}
        size = padded_batch(self.engine.mesh, size)
        batch = make_batch(requests, size, self.context, end_tokens=self.end_tokens, smallest=form.capacity, **options)
        return Run(self.engine, strategy, batch, known, is_planned, legacies)

    def form_of(self, requests: Sequence[Request], strategy: Strategy, settings: Settings) -> Form:
        """Returns the least that a program needs for these requests."""
        if settings.template is not None:  # an earlier end token would cut it off
            least = max(settings.min_new_tokens, requests[0].last_given)
            settings = dataclasses.replace(settings, min_new_tokens=least)
        longest = max(row.slots for row in requests)
        smallest = SMALLEST_BUCKET if self.is_incremental(strategy) else SMALLEST_CANVAS
        return Form(bucket(longest, self.context, smallest), self.sampler(settings), settings.logprobs)

    def is_incremental(self, strategy: Strategy) -> bool:
        """Returns whether a pass reads the text from the KV cache, and not from the whole buffer."""
        return strategy.prefills(self.masking) and not isinstance(self.engine.model, Uncached)


def require_model(model: Any, role: str = "model") -> None:
    if not isinstance(model, LanguageModel):
        raise UsageError(
            f"The {role} must be what pardec.load or pardec.wrap returns, not {model!r:.60}. Load it first."
        )


def _in_order(pieces: Iterable[Piece], index: int) -> Iterator[Generation]:
    early: dict[int, Generation] = {}
    for piece in pieces:
        if piece.result is not None:
            early[piece.number] = piece.result
        while index in early:
            yield early.pop(index)
            index += 1
