"""The dashboard on a loopback port, in front of a fleet that the command line can reach and a browser cannot.

Any local user and any web page can reach such a port. So the API needs a token made for this run, which a
page of another origin cannot send, and the Host header must name loopback, which a rebound name does not.
"""

import hmac
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.middleware.trustedhost import TrustedHostMiddleware

from sandfleet.errors import Unauthorized, Unavailable
from sandfleet_store.runtime.http_server import uvicorn_config

from ..api.middleware.problems import AnswerErrors
from ..api.streams import BYTES, streamed
from . import files

_PASSED_BACK = ("content-disposition", "retry-after", "www-authenticate")


def make_bridge(send: Callable[[str, str, bytes], Awaitable[httpx.Response]], token: str) -> FastAPI:
    """`send` passes a method, a target and a body to the fleet. Its own token never reaches the browser."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.include_router(files.router)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"], www_redirect=False)
    app.add_middleware(AnswerErrors)

    @app.api_route("/v1/{rest:path}", methods=["GET", "POST", "DELETE"])
    async def pass_on(request: Request) -> Response:
        if not hmac.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {token}".encode()
        ):
            raise Unauthorized("this needs the link that the running `sandfleet dashboard` has printed")
        target = b"?".join(filter(None, (request.scope["raw_path"], request.scope["query_string"])))
        answer = await send(request.method, target.decode("latin-1"), await request.body())
        headers = {name: answer.headers[name] for name in _PASSED_BACK if name in answer.headers}
        response = await streamed(_body(answer), answer.headers.get("content-type", BYTES), headers)
        response.status_code = answer.status_code
        return response

    return app


async def _body(answer: httpx.Response) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(answer):
            async for chunk in answer.aiter_bytes():
                yield chunk
    except httpx.TransportError:
        raise Unavailable("the fleet broke off its answer") from None


def serve(app: FastAPI, listener: socket.socket) -> None:
    """Run until a signal."""
    # No time to finish, since a live log would never end.
    config = uvicorn_config(app, log_level="critical", server_header=False, timeout_graceful_shutdown=0)
    uvicorn.Server(config).run([listener])
