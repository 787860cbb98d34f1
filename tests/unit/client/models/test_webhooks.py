"""The `standardwebhooks` library signs and verifies here too, as a second opinion."""

import base64
import json
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from standardwebhooks import Webhook, WebhookVerificationError

from sandfleet import InvalidRequest, InvalidWebhook, JobStatus, verify_webhook
from sandfleet_workers.webhooks import signed_request

KEY = bytes(range(32))
SECRET, OTHER = ("whsec_" + base64.b64encode(key).decode() for key in (KEY, KEY[::-1]))
END = datetime(2026, 1, 1, tzinfo=UTC)
JOB = JobStatus(
    id="job_1",
    state="failed",
    tenant="acme",
    command="false",
    template="base@1",
    priority=50,
    cpus=1,
    memory=128,
    disk=64,
    exit_code=1,
    stdout="grüß\n",
    created_at=END,
    finished_at=END,
)
BODY = signed_request(JOB, [KEY], 0)[1]


def by_the_library(body=BODY, secret=SECRET, age=0):
    sent = int(time.time()) - age
    signature = Webhook(secret).sign("msg_1", datetime.fromtimestamp(sent, UTC), body)
    return {"webhook-id": "msg_1", "webhook-timestamp": str(sent), "webhook-signature": signature}


def test_what_a_worker_signs_passes_both_verifiers():
    headers, body = signed_request(JOB, [KEY], int(time.time()))
    event = verify_webhook(body, headers, SECRET)
    assert (event.id, event.type, event.timestamp, event.data) == ("msg_1", "job.failed", END, JOB)
    assert Webhook(SECRET).verify(body, headers) == json.loads(body)


@pytest.mark.parametrize("secret", [SECRET, SECRET + "\n", SECRET[6:], SECRET.rstrip("="), [OTHER, SECRET]])
def test_what_the_library_signs_passes_however_the_secret_and_the_headers_are_written(secret):
    headers = {name.title(): value for name, value in by_the_library().items()}
    assert verify_webhook(BODY, headers, secret).data == JOB


def test_one_sound_signature_among_others_is_enough():
    headers = by_the_library()
    others = f"v1a,AAAA nonsense {by_the_library(secret=OTHER)['webhook-signature']}"
    headers["webhook-signature"] = f"{others} {headers['webhook-signature']}"
    assert verify_webhook(BODY, headers, SECRET).id == "msg_1"
    with pytest.raises(InvalidWebhook, match="no signature matches"):
        verify_webhook(BODY, headers | {"webhook-signature": others}, SECRET)


@pytest.mark.parametrize(
    ("body", "change", "says"),
    [
        (BODY + b" ", dict, "no signature matches"),
        (BODY, lambda h: h | {"webhook-id": "msg_2"}, "no signature matches"),
        (BODY, lambda h: h | {"webhook-timestamp": str(int(time.time()) + 9)}, "no signature matches"),
        (BODY, lambda h: h | {"webhook-signature": "v2" + h["webhook-signature"][2:]}, "no signature"),
        (BODY, lambda h: h | {"webhook-timestamp": "nan"}, "whole seconds"),
        (BODY, lambda h: h | {"webhook-signature": ""}, "no header webhook-signature"),
        (BODY, lambda h: {}, "no header webhook-id"),
        (BODY, lambda h: by_the_library(secret=OTHER), "no signature matches"),
        (BODY, lambda h: by_the_library(age=3600), "s ago"),
        (BODY, lambda h: by_the_library(age=-3600), "s from now"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_both_verifiers_refuse_what_was_changed_or_is_stale(body, change, says):
    headers = change(by_the_library())
    with pytest.raises(InvalidWebhook, match=says):
        verify_webhook(body, headers, SECRET)
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body, headers)


def test_the_tolerance_can_be_widened():
    assert verify_webhook(BODY, by_the_library(age=3600), SECRET, tolerance=7200).data == JOB


@given(st.sampled_from(sorted(by_the_library())), st.text(st.characters(codec=None)))
def test_no_header_value_raises_anything_else(name, value):
    with pytest.raises(InvalidWebhook):
        verify_webhook(BODY, by_the_library() | {name: value}, SECRET)


@pytest.mark.parametrize("body", [b"\xff", b"[]", b'{"type": "job.failed"}'])
def test_a_signed_body_that_reports_no_job_is_refused(body):
    with pytest.raises(InvalidWebhook, match="reports no job"):
        verify_webhook(body, by_the_library(body), SECRET)


@pytest.mark.parametrize(
    ("body", "secret"),
    [(BODY, ""), (BODY, "whsec_"), (BODY, []), (BODY, "hunter 2!"), (json.loads(BODY), SECRET)],
)
def test_the_receivers_own_mistake_is_another_error_and_shows_no_secret(body, secret):
    with pytest.raises(InvalidRequest) as caught:
        verify_webhook(body, by_the_library(), secret)
    assert "hunter" not in str(caught.value)
