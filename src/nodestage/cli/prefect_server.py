"""The Prefect server of `nodestage serve`: `python -m nodestage.cli.prefect_server HOST PORT`.

On SQLite, a request that reads and then writes gets a 503 if another has written meanwhile.
Prefect's own client tries again, but its UI does not, so a busy machine would lose submitted runs.
"""

from __future__ import annotations

import asyncio
import gc
import random
import sys
from http import HTTPStatus

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_TRIES = 20


class RetryWhenBusy:
    """Serves a request again for as long as the database is busy, up to a limit."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        body = await Request(scope, receive).body()
        for tries in range(1, _TRIES + 1):
            if await self._answers(dict(scope), body, receive, send, is_last=tries == _TRIES):
                return
            await asyncio.sleep(random.uniform(0, 0.05 * tries))

    async def _answers(
        self, scope: Scope, body: bytes, receive: Receive, send: Send, *, is_last: bool
    ) -> bool:
        unread: list[Message] = [{"type": "http.request", "body": body}]
        is_busy = False

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_unless_busy(message: Message) -> None:
            nonlocal is_busy
            is_busy |= message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE and not is_last
            if not is_busy:
                await send(message)

        try:
            await self._app(scope, receive_again, send_unless_busy)
        except Exception:  # Starlette raises the database's error again, after its answer
            if not is_busy:
                raise
        return not is_busy


def main(host: str, port: str) -> None:
    gc.set_threshold(50_000)  # as in the command
    import uvicorn
    from prefect.plugins import load_prefect_collections
    from prefect.server.api.server import create_app

    load_prefect_collections()  # their blocks are registered as the server starts
    app = RetryWhenBusy(create_app(final=True))
    uvicorn.run(app, host=host, port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
