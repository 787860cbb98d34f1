"""The Celery messages between servers and workers. They carry only ids: the work itself is in the ledger."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sandfleet.errors import Unavailable

from . import redis_url

ATTEMPT = "sandfleet.attempt"  # one argument for each attempt: [job id, attempt number]
PING = "sandfleet.ping"  # (); a worker sends it to itself, to know that it is consuming
WEBHOOK = "sandfleet.webhook"  # (tenant, job id)
WORKER_QUEUES = "sandfleet.worker."
WEBHOOK_QUEUE = "sandfleet.webhooks"


def celery_app(url: str) -> Any:
    from celery import Celery
    from kombu.transport.redis import Channel

    app = Celery("sandfleet", set_as_current=False)
    settings = redis_url.broker_settings(url)
    # The ledger sends again what is not claimed. Celery's own bookkeeping of deliveries, its retries and its
    # results would only add writes to Redis.
    settings["broker_transport_options"] |= {"ack_emulation": False, "max_retries": 0}
    Channel.do_restore = False  # where it cannot put a message back, it leaves it in a temporary file
    app.conf.update(
        **settings,
        # Unlike `broker_url`, these are not overridden by a CELERY_BROKER_URL meant for another program.
        broker_read_url=settings["broker_url"],
        broker_write_url=settings["broker_url"],
        accept_content=["json"],
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
        worker_disable_rate_limits=True,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app


class TaskSender:
    """Sends from one thread of its own, since kombu blocks."""

    def __init__(self, url: str) -> None:
        self._app = celery_app(url)
        self._thread = ThreadPoolExecutor(1, "celery-send")
        self._producer: Any = None

    async def send(self, task: str, queue: str, *arguments: object) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._send, task, queue, arguments)

    def _send(self, task: str, queue: str, arguments: tuple[object, ...]) -> None:
        from kombu.exceptions import KombuError
        from redis import RedisError

        # A kept connection may have died with an earlier Redis, so its failure is worth one fresh try.
        for last_try in (self._producer is None, True):
            try:
                self._producer = self._producer or self._app.amqp.Producer(self._app.connection_for_write())
                self._app.send_task(task, arguments, queue=queue, producer=self._producer, ignore_result=True)
                return
            except (KombuError, RedisError, OSError) as error:
                self._disconnect()
                if last_try:
                    raise Unavailable(f"cannot send to the queue {queue}: {error}") from None

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            producer.connection.collect()

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)
