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
    """An iterator over the pieces of one output's text, which decodes as it is read. `LanguageModel.stream` makes it.

    Attributes:
        result: The whole `Generation` once the pieces have run out. It is None while decoding goes on.
    """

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
    """A model with its tokenizer and its drafts. Get one from `load` or `wrap`.

    Threads may share it. Another process must be spawned, not forked, and a loaded model that is sent there loads anew.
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
        draft_names: Sequence[str] = (),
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
        self.draft_names = tuple(draft_names)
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
        """The target's tree of parameters, as `pardec.generate` takes it."""
        return self.engine.model.params

    def strategy(self, spec: Strategy | str | None = None, settings: Settings | None = None) -> Strategy:
        """Returns the strategy, once it is known to suit this model and any `settings`, and to have its drafts."""
        strategy = parse_strategy(usual_strategy(self.masking, self.heads) if spec is None else spec)
        strategy.check_model(self.masking)
        if settings is not None:
            settings.check_fits(strategy, self.vocab_size)
        for kind in required_drafts(strategy):
            if kind not in self.heads:
                raise missing_draft(strategy.name, kind, self.heads)
        return strategy

    def with_end_tokens(self, end_tokens: Sequence[int]) -> Self:
        """Returns a model with the same weights and programs, which ends at other tokens."""
        other = copy.copy(self)
        other.engine = self.engine
        other.end_tokens = tuple(end_tokens)
        return other

    def generate(
        self, prompt: Prompt = "", strategy: Strategy | str | None = None, *, index: int = 0, **settings: Any
    ) -> Generation:
        """Decodes one prompt.

        A checkpoint's own sampling defaults never apply. Logit processors come first, and then `temperature`, `top_k`,
        `top_p` and `min_p`.

        Args:
            prompt: Text, a list of chat messages, or a list of token ids, which get no chat template.
            strategy: An instance, or its spelling as in `--strategy`. None picks one for the model and its drafts.
            index: With the seed, it decides the samples, so that a row of a batch can be rerun alone.
            **settings: Any of the keywords below, which every method that takes settings shares.
            max_new_tokens: The most tokens to generate. By default it is the length of a `template`, an
                encoder-decoder's own limit or else 256, as far as the context has room.
            fit_context: If true, a `max_new_tokens` that does not fit the context is cut, not refused.
            min_new_tokens: End tokens are forbidden among this many first tokens. The default is 0.
            ignore_eos: If true, end tokens are forbidden altogether.
            stop: A string, or several, at which the output ends. It is left out of the text.
            temperature: The sampling temperature. The default, 0, is greedy.
            top_k: Samples among this many likeliest tokens. The default, 0, is off.
            top_p: Samples among the likeliest tokens that make up this probability. The default, 1, is off.
            min_p: Samples among tokens at least this likely, relative to the likeliest. The default, 0, is off.
            seed: The seed for sampling. The default is 0.
            repetition_penalty: Above the default of 1, it discourages the tokens of the prompt and the output so far.
            presence_penalty: It is subtracted from the logit of each token in the output so far. The default is 0.
            frequency_penalty: Like `presence_penalty`, but subtracted once for each occurrence. The default is 0.
            banned_tokens: Token ids that are never generated.
            processors: Further logit processors, as instances of `Processor`. They run after the built-in ones.
            regex: A regular expression that the whole output matches, unless the limit cuts it off.
            json_schema: A JSON schema that the output follows in the same way, as a dict, JSON text or a file.
            template: For unmasking, the answer as text or token ids, with the mask token for each missing token.
            raw: If true, the chat template is left out.
            system: A system prompt, for a prompt that has none.
            chat_template: A Jinja file, Jinja source or `"vicuna"`, in place of the model's own chat template.
            template_kwargs: Variables for the chat template, such as `tools`, as a dict or JSON text.
            logprobs: If true, the result has each token's log-probability.
            prefix_cache: Megabytes for the KV cache of earlier texts, whose prefixes are not prefilled again. The
                default is 256 on the CPU kernels, and 0 elsewhere.
            audio: For Whisper, a sound: a file, its bytes, or `(samples, sample_rate)`.
            language: The sound's language, such as `"en"`. By default it is the checkpoint's, or is detected.
            task: For Whisper, `"transcribe"`, or `"translate"` into English. By default it is the checkpoint's, or
                else the former.
            image: For SmolVLM, a file, its bytes, a Pillow image, an array of `uint8`, or a list of those.
            image_size: The pixels that an image's longer side is scaled to. The default is the checkpoint's.
            truncate: If true, a source text that exceeds the encoder's context is cut, not refused.
            checkpoint_rules: If false, an encoder-decoder's forced and suppressed tokens and length rules are lifted.

        Returns:
            The text, its tokens and the statistics of decoding.

        Example:
            >>> table = jnp.roll(jnp.eye(10), 1, axis=1)  # the next token is the last one plus 1
            >>> model = pardec.wrap(lambda params, tokens, *_: params[tokens], table, vocab_size=10, context=64)
            >>> result = model.generate([5, 6], "jacobi", max_new_tokens=8, stop="<9>")
            >>> result.token_ids, result.finish_reason
            ([7, 8, 9], 'stop')
        """
        return next(self.generate_many([prompt], strategy, index=index, **settings))

    def stream(
        self, prompt: Prompt = "", strategy: Strategy | str | None = None, *, index: int = 0, **settings: Any
    ) -> Stream:
        """Decodes one prompt, and gives its text as it comes.

        Args:
            prompt: As in `generate`.
            strategy: As in `generate`.
            index: As in `generate`.
            **settings: Those of `generate`.

        Returns:
            An iterator over pieces of text, which join to the text that `generate` returns.

        Example:
            >>> model = pardec.load("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> stream = model.stream("Tell me a joke.", max_new_tokens=32)
            >>> for text in stream:
            ...     print(text, end="")
            >>> passes = stream.result.passes
        """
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
        """Decodes many prompts. As rows of the batch finish, later prompts join it where they can.

        Args:
            prompts: Any iterable of prompts, each as in `generate`. It is read as decoding goes on.
            strategy: As in `generate`.
            batch_size: The most rows that are decoded together.
            index: The index of the first prompt. The others count on from it.
            overrides: For each prompt, a dict of the settings that it changes. Prompts beyond its end change none.
            num_samples: Gives the results of repeating each prompt this often, from one prefill where possible. With
                a `batch_size` of 1, all samples of a prompt are decoded together.
            **settings: Those of `generate`.

        Returns:
            An iterator that yields the results in input order, as they are ready.

        Example:
            >>> table = jnp.roll(jnp.eye(10), 1, axis=1)  # the next token is the last one plus 1
            >>> model = pardec.wrap(lambda params, tokens, *_: params[tokens], table, vocab_size=10, context=64)
            >>> overrides = [{"max_new_tokens": 1}, {"max_new_tokens": 3}]
            >>> results = model.generate_many([[1], [5]], "jacobi", batch_size=2, overrides=overrides)
            >>> [result.token_ids for result in results]
            [[2], [6, 7, 8]]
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

        Args:
            prompt: As in `generate`.
            completion: Text or token ids. Text is tokenised apart from the prompt, and gets no end token.
            top_logprobs: How many of the likeliest tokens to list at each position, up to 20.
            **settings: Those of `generate` that shape the prompt, such as `raw`, `system` or `audio`.

        Returns:
            The scored tokens with their log-probabilities.

        Example:
            >>> table = jnp.roll(jnp.eye(10), 1, axis=1)  # the next token is the last one plus 1
            >>> model = pardec.wrap(lambda params, tokens, *_: params[tokens], table, vocab_size=10, context=64)
            >>> score = model.score([5, 6], [7, 8])
            >>> round(score.total, 2), score.is_greedy
            (-2.92, True)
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
        """Decodes the prompts, and saves recycling's table for the option `warm` of `recycling` and `auto`.

        Args:
            path: The file to write.
            prompts: At least one prompt, each as in `generate`.
            batch_size: The most rows that are decoded together.
            **settings: Those of `generate`.

        Returns:
            The number of predictions in the table.

        Example:
            >>> model = pardec.load("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> size = model.save_table("table.safetensors", ["Name three primes.", "Why is the sky blue?"])
            >>> result = model.generate("Name five primes.", "recycling:warm=table.safetensors")
        """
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
        """Returns one prefilled batch of `size` rows, or of the next size that divides over the mesh."""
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
