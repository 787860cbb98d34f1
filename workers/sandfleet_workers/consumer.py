"""The Celery worker, in a thread beside the event loop. Each task only hands its message to the loop."""

import asyncio
import contextvars
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import structlog
from celery.worker import state
from celery.worker.consumer import Consumer as CeleryConsumer

from sandfleet.errors import HostError
from sandfleet_store.backends import Backends
from sandfleet_store.runtime import celery_tasks
from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.retries import repeat_forever

log = structlog.get_logger()

_PINGS_PER_LEASE = 4


class _Reconnecting(CeleryConsumer):  # type: ignore[misc]
    def ensure_connected(self, conn: Any) -> Any:
        # Celery's own pauses grow to 30 s, for which a worker would idle beside a Redis that is back.
        return conn.ensure_connection(
            interval_start=0.1, interval_step=0.2, interval_max=1, callback=state.maybe_shutdown
        )


class QueueConsumer:
    def __init__(self, backends: Backends, name: str) -> None:
        self._settings, self._sender = backends.settings, backends.sender
        self._name, self._queue = name, celery_tasks.WORKER_QUEUES + name
        self._heard = -math.inf
        self.on_consuming: Callable[[], None] = lambda: None

    def consuming(self) -> bool:
        """Proven by messages that went through its own queue. A connection alone proves nothing."""
        return time.monotonic() - self._heard < self._settings.lease

    async def run(self, handlers: dict[str, Any]) -> None:
        """Consume until cancelled or broken. The handlers, by task name, are called on the event loop."""
        app, crashed = self._app(handlers), Future[None]()
        crashed.set_running_or_notify_cancel()

        def consume() -> None:
            try:
                self._consume(app)
            except Exception as error:
                log.exception("Celery crashed")
                crashed.set_exception(HostError(f"cannot consume the queue: Celery failed with {error!r}"))

        threading.Thread(target=consume, name="celery", daemon=True).start()
        try:
            async with background(repeat_forever("checking the queue", self._ping, longest_pause=1.0)):
                await asyncio.wrap_future(crashed)
        finally:
            state.should_stop = 0  # the exit code that Celery's loop stops with

    def _app(self, handlers: dict[str, Any]) -> Any:
        app = celery_tasks.celery_app(self._settings.need("redis_url"))
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()

        def register(name: str, handler: Callable[..., None]) -> None:
            def task(*arguments: object) -> None:
                with suppress(RuntimeError):  # the loop has closed, and the ledger will send it elsewhere
                    loop.call_soon_threadsafe(handler, *arguments, context=context.copy())

            app.task(name=name, shared=False)(task)

        for name, handler in {**handlers, celery_tasks.PING: self._pinged}.items():
            register(name, handler)
        return app

    def _consume(self, app: Any) -> None:
        app.set_default()  # the app in which the pool's thread finds its tasks
        while state.should_stop is None:  # Celery gives up on errors that it does not know
            app.WorkController(
                hostname=f"sandfleet@{self._name}",
                queues=[self._queue, celery_tasks.WEBHOOK_QUEUE],
                pool_cls="threads",
                concurrency=1,
                consumer_cls=_Reconnecting,
                without_heartbeat=True,
                without_mingle=True,
                without_gossip=True,
            ).start()
            time.sleep(1)

    async def _ping(self) -> None:
        await self._sender.send(celery_tasks.PING, self._queue)
        await asyncio.sleep(self._settings.lease / _PINGS_PER_LEASE)

    def _pinged(self) -> None:
        was_consuming, self._heard = self.consuming(), time.monotonic()
        if not was_consuming:
            log.info("consuming", queue=self._queue)
            self.on_consuming()
