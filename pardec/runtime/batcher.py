"""Takes many requests through one batch: as rows finish, the next requests join it."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from pardec.core.strategy import Strategy
from pardec.runtime.following import STREAMING, Follower, RowReader, Watch
from pardec.runtime.prefixes import DEFAULT_MEGABYTES, Prefix, PrefixStore
from pardec.runtime.programs import Legacies
from pardec.runtime.results import Piece
from pardec.runtime.runner import Run
from pardec.runtime.settings import Settings
from pardec.runtime.tables import TableWriter
from pardec.text.batching import LONG_BUCKET, SMALLEST_BUCKET, Form, Request, bucket

if TYPE_CHECKING:
    from pardec.runtime.language_model import LanguageModel

UNTOUCHED_BYTES = 4 << 30  # of a KV cache; the system may refuse more, even if it stays unused


@dataclasses.dataclass
class Batcher:
    """Rows join only where that cannot change their tokens. Elsewhere a batch runs to its end before the next begins.

    Attributes:
        size: The most rows in the batch.
        settings: The settings of the requests that have none of their own.
        padded: Whether the batch has that size even if there are fewer requests.
        table: Gathers recycling's predictions from the finished rows.
        prefixes: The store of finished texts, in place of the model's own.
        legacies: What finished rows leave to later ones, in place of the model's own.
        forks: Whether the requests are samples of their prompts. A batch then holds those of one, prefilled once.
    """

    model: "LanguageModel"
    strategy: Strategy
    settings: Settings
    size: int
    watch: Watch
    padded: bool = False
    table: TableWriter | None = None
    prefixes: PrefixStore | None = None
    legacies: Legacies | None = None
    forks: bool = False

    def __post_init__(self) -> None:
        self._waiting: collections.deque[Request] = collections.deque()
        self._form: Form | None = None
        self._may_join = True

    def run(
        self, requests: Iterable[Request], is_wanted: Callable[[Request], bool] = lambda _: True
    ) -> Iterator[Piece]:
        """Yields every row's text as it comes. A row that is no longer wanted ends without a result.

        While any row runs, `requests` is asked again even if it has run out.
        """

        def with_settings(request: Request) -> Request:
            return request if request.settings else request._replace(settings=self.settings)

        self._unread = map(with_settings, requests)
        if not self.padded:
            self.size = len(self._next(self.size))
        while self._next(1):
            follower = (self.forks and self._joins and self._fork()) or self._open()
            while self._admit(follower):
                yield from self._visit(follower)
                follower.readers = {row: each for row, each in follower.readers.items() if is_wanted(each.request)}
            del follower  # and its KV cache, before the next one is made

    def _next(self, count: int) -> list[Request]:
        self._waiting.extend(itertools.islice(self._unread, max(0, count - len(self._waiting))))
        return list(itertools.islice(self._waiting, count))

    def _open(self) -> Follower:
        """Starts a batch: empty if its rows are better prefilled one by one, and otherwise with the next requests."""
        coming = self._next(self.size + 1 if self._joins else self.size)
        first = coming[0]
        alike = list(itertools.takewhile(lambda row: row.settings is first.settings, coming[: self.size]))
        is_mixed = len(alike) < len(coming[: self.size])
        one_by_one = self._joins and (is_mixed or (len(coming) > self.size and self.model.kernels.skips_padding))

        form = self._form_of(first)
        earlier = [self._form] if self._form and self._joins else []  # so that a job's programs only ever widen
        for other in (*map(self._form_of, coming if one_by_one else alike), *earlier):
            form = form.widened(other)
        self._form = form
        rows = [] if one_by_one else [self._waiting.popleft() for _ in alike]
        run = self.model.start(rows, self.size, self.strategy, first.settings, form, self._known(rows), self._legacies)
        follower = Follower(run, self.watch)
        follower.add(dict(enumerate(map(self._reader, rows))), run)
        return follower

    def _fork(self) -> Follower | None:
        """Starts a batch with the samples of the next prompt, unless the strategy's state cannot be copied by row."""
        coming = self._next(self.size)
        first = coming[0]
        samples = list(itertools.takewhile(lambda row: row.tokens is first.tokens and row.chunk == first.chunk, coming))
        form = self._form_of(first)
        self._form = form
        run = self.model.start([], self.size, self.strategy, first.settings, form, (), self._legacies)
        prefilled = self._alone(first, run, form)
        # A user's own layers would not look for the prompt in another row.
        shares = self.model.engine.has_equal_bits and self.model.checkpoint is not None and self.model.masking.is_causal
        shares &= run.strategy.has_causal_logits  # or it may rewrite the prompt's entries, for each sample in its way
        self._may_join = run.fork(prefilled, first.settings.seed, [row.number for row in samples], shares)
        if not self._may_join:
            return None
        follower = Follower(run, self.watch)
        follower.add({row: self._reader(self._waiting.popleft()) for row in range(len(samples))}, run)
        return follower

    def _admit(self, follower: Follower) -> bool:
        """Fills the free rows, and returns whether any row runs."""
        assert self._form is not None
        run = follower.run
        for row in range(run.size):
            if row in follower.readers or self.forks or not self._joins or not self._next(1):
                continue
            request = self._waiting[0]
            own = self._form_of(request)
            if not self._form.takes(own):
                break
            newcomer = self._alone(request, run, own.widened(self._form))
            self._may_join = run.join(newcomer, row)
            if self._may_join:
                follower.add({row: self._reader(self._waiting.popleft())}, newcomer)
        return bool(follower.readers)

    def _alone(self, request: Request, batch: Run, form: Form) -> Run:
        """Prefills a request in a run of one, under the plan of the batch that it will join."""
        known = self._known([request])
        return self.model.start(
            [request], 1, batch.strategy, request.settings, form, known, self._legacies, is_planned=True
        )

    def _visit(self, follower: Follower) -> Iterator[Piece]:
        """A stop string or a free row should not go unnoticed for long."""
        readers = dict(follower.readers)
        is_urgent = (self._joins and self._next(1)) or any(each.request.settings.stop for each in readers.values())
        pieces = follower.advance(min(self.watch.steps, STREAMING.steps) if is_urgent else self.watch.steps)
        finished = [row for row in readers if row not in follower.readers]
        for row in finished:
            follower.run.bequeath(row)
            if bound := self._prefix_bytes(readers[row].request):
                follower.run.keep_prefix(row, self._store, bound)
        if finished and self.table is not None:
            self.table.add(follower.run.state, finished)
        yield from pieces

    def _known(self, rows: Sequence[Request]) -> list[Prefix | None]:
        return [self._store.longest(row.tokens[:-1]) if self._prefix_bytes(row) else None for row in rows]

    def _reader(self, request: Request) -> RowReader:
        return RowReader(request, self.model.tokenizer, self.model.end_tokens)

    def _form_of(self, request: Request) -> Form:
        form = self.model.form_of([request], self.strategy, request.settings)
        return form._replace(capacity=max(form.capacity, self._usual_capacity))

    @property
    def _joins(self) -> bool:
        model = self.model
        return self._may_join and self.size > 1 and model.engine.mesh is None and model.is_incremental(self.strategy)

    @property
    def _store(self) -> PrefixStore:
        return self.prefixes or self.model.engine.prefixes

    @property
    def _legacies(self) -> Legacies:
        return self.model.engine.legacies if self.legacies is None else self.legacies

    @property
    def _usual_capacity(self) -> int:
        """Where unused slots cost neither time nor memory, one program serves nearly all lengths."""
        model = self.model
        if not (model.engine.has_equal_bits and model.masking.kind == "autoregressive"):
            return 0
        affordable = UNTOUCHED_BYTES // (self.size * model.engine.cache_bytes_per_token)
        return bucket(min(LONG_BUCKET, max(affordable // 2, SMALLEST_BUCKET)), model.context)

    def _prefix_bytes(self, request: Request) -> int:
        """Returns the bound of the store of prefixes, or 0 if this request has nothing to do with it."""
        engine = self.model.engine
        if engine.mesh is not None or engine.masking.kind != "autoregressive" or request.source is not None:
            return 0
        megabytes = request.settings.prefix_cache
        return (DEFAULT_MEGABYTES * engine.has_equal_bits if megabytes is None else megabytes) << 20
