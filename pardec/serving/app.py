"""The endpoints, and the limits that stand before them."""

import asyncio
import concurrent.futures
import json
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.results import Generation, Piece
from pardec.serving.queries import Query, read_query
from pardec.serving.replies import Json, Reply
from pardec.serving.scheduler import Scheduler

CLIENT_LEFT = 499


class Server:
    """Serves one model. A request may name any of `strategies`, of which the first is the usual one."""

    def __init__(
        self,
        model: LanguageModel,
        strategies: Mapping[str, Strategy],
        scheduler: Scheduler,
        max_body_bytes: int,
        api_key: str | None = None,
    ):
        self._model = model
        self._strategies = strategies
        self._scheduler = scheduler
        self._max_body_bytes = max_body_bytes
        self._api_key = api_key
        self._scoring = concurrent.futures.ThreadPoolExecutor(1)  # since each score takes a KV cache
        self._watchers: set[asyncio.Task[None]] = set()

    def app(self, hosts: Sequence[str] = ("*",)) -> Starlette:
        """Returns the application, which answers only under these host names."""
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
        ]
        handlers: Any = dict.fromkeys((HTTPException, UsageError, ClientDisconnect), _refusal)
        middleware = [Middleware(TrustedHostMiddleware, allowed_hosts=hosts)]
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"rows": len(self._scheduler)})

    async def _models(self, request: Request) -> Response:
        self._authorise(request)
        model = {"id": self._model.name, "object": "model", "created": 0, "owned_by": "pardec"}
        return JSONResponse({"object": "list", "data": [model | {"strategies": list(self._strategies)}]})

    async def _complete(self, request: Request) -> Response:
        self._authorise(request)
        body = await self._body(request)
        if body.get("model") not in (None, self._model.name):
            raise HTTPException(404, f"This server has only the model {self._model.name}. Name that, or none.")
        is_chat = request.url.path.endswith("/chat/completions")
        limits = self._strategies, self._scheduler.max_rows
        query = await run_in_threadpool(read_query, body, is_chat, self._model, *limits)
        reply = Reply(self._model, query)
        results: list[Generation] = []
        choices = self._choices(query, reply, results, *self._submit(request, query))
        if query.streams:
            return StreamingResponse(_events(query, reply, choices, results), media_type="text/event-stream")
        whole = sorted([choice async for choice in choices], key=lambda choice: choice["index"])
        return JSONResponse(reply.envelope | {"choices": whole, "usage": reply.usage(results)})

    def _authorise(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self._api_key and not secrets.compare_digest(given, f"Bearer {self._api_key}".encode()):
            raise HTTPException(401, "The API key is wrong or missing. Send it as Authorization: Bearer KEY.")

    async def _body(self, request: Request) -> Json:
        # A page in a browser cannot send this type to another site unasked.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "The body must be JSON. Send Content-Type: application/json.")
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > self._max_body_bytes:
                raise HTTPException(413, f"The body has more than {self._max_body_bytes} bytes. Send less at a time.")
        try:
            body = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The body is not JSON: {error}.") from None
        if not isinstance(body, dict):
            raise UsageError("The body must be a JSON object.")
        return body

    def _submit(self, request: Request, query: Query) -> tuple[list[int], asyncio.Queue[Piece | Exception]]:
        """Returns the rows' numbers and the queue of their pieces. They are freed when the connection is done."""
        loop = asyncio.get_running_loop()
        news: asyncio.Queue[Piece | Exception] = asyncio.Queue()

        def deliver(piece: Piece | Exception) -> None:
            loop.call_soon_threadsafe(news.put_nowait, piece)

        numbers = self._scheduler.submit(query.requests, query.strategy, deliver)
        if numbers is None:
            message = f"The server holds at most {self._scheduler.max_rows} rows, and is full. Try again later."
            raise HTTPException(429, message, {"Retry-After": "1"})

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            self._scheduler.release(numbers)
            news.put_nowait(ClientDisconnect())

        watcher = asyncio.create_task(watch())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return numbers, news

    async def _choices(
        self,
        query: Query,
        reply: Reply,
        results: list[Generation],
        numbers: list[int],
        news: asyncio.Queue[Piece | Exception],
    ) -> AsyncIterator[Json]:
        """Yields each choice once it is whole, or in a stream piece by piece, and adds it to `results`."""
        while len(results) < len(numbers):
            piece = await news.get()
            if isinstance(piece, Exception):
                raise piece if isinstance(piece, ClientDisconnect) else HTTPException(500, f"Decoding failed: {piece}")
            index = numbers.index(piece.number)
            if (result := piece.result) is None:
                if query.streams and piece.text:
                    yield reply.choice(index, piece.text, None, None)
                continue
            logprobs = None
            if query.top_logprobs is not None:
                logprobs = await asyncio.wrap_future(self._scoring.submit(reply.logprobs, index, result))
            self._scheduler.release([piece.number])
            results.append(result)
            yield reply.choice(index, piece.text if query.streams else result.text, result, logprobs)


async def _events(
    query: Query, reply: Reply, choices: AsyncIterator[Json], results: Sequence[Generation]
) -> AsyncIterator[str]:
    try:
        async for choice in choices:
            yield f"data: {json.dumps(reply.envelope | {'choices': [choice]})}\n\n"
        if query.streams_usage:
            yield f"data: {json.dumps(reply.envelope | {'choices': [], 'usage': reply.usage(results)})}\n\n"
    except (HTTPException, UsageError, ClientDisconnect) as error:
        yield f"data: {_described(error)[1]}\n\n"
    yield "data: [DONE]\n\n"


def _refusal(_: Request, error: Exception) -> Response:
    status, content = _described(error)
    return Response(content, status, getattr(error, "headers", None), "application/json")


def _described(error: Exception) -> tuple[int, str]:
    """Returns the status, and the error in OpenAI's form."""
    status = getattr(error, "status_code", CLIENT_LEFT if isinstance(error, ClientDisconnect) else 400)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, json.dumps({"error": {"message": getattr(error, "detail", str(error)), "type": kind}})
