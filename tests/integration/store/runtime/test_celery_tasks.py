import tempfile

from sandfleet_store.runtime.celery_tasks import PING, celery_app
from tests.support.redis import RedisServer


def test_a_message_that_is_in_hand_when_redis_dies_leaves_no_file(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    with RedisServer(tmp_path / "redis") as redis:
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        (app := celery_app(redis.url)).send_task(PING, queue="queue")
        channel = app.connection_for_read().channel()
        assert channel.basic_get("queue")
        redis.kill()
        channel.qos.restore_unacked_once()  # as when Celery drops the connection
    assert list(folder.iterdir()) == []
