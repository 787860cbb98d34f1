import time

import pytest

from sandfleet import HostError, Unauthorized
from sandfleet_store import proof

KEY = b"k" * 32
REQUEST = {"method": "POST", "target": "/sandboxes/a/kill?id=1", "token": "t"}


def proven(key=KEY, body=b"{}"):
    return proof.prove_request(key, **REQUEST, body=body)


def test_a_proof_is_good_once():
    verifier, given = proof.Verifier(KEY), proven()
    verifier.check(**REQUEST, proof=given).check_body(b"{}")
    with pytest.raises(Unauthorized, match="used before"):
        verifier.check(**REQUEST, proof=given)


@pytest.mark.parametrize(
    "change",
    [
        {"method": "GET"},
        {"target": "/sandboxes/b/kill?id=1"},
        {"target": "/sandboxes/a/kill?id=2"},
        {"token": "u"},
    ],
)
def test_a_proof_fits_no_other_request(change):
    with pytest.raises(Unauthorized):
        proof.Verifier(KEY).check(**REQUEST | change, proof=proven())


@pytest.mark.parametrize("body", [b"[]", b"", None])
def test_a_proof_fits_no_other_body(body):
    with pytest.raises(Unauthorized):
        proof.Verifier(KEY).check(**REQUEST, proof=proven()).check_body(body)


@pytest.mark.parametrize(
    "given", ["", "1", "1.2.3.4.é", proven(b"x" * 32)], ids=["none", "short", "odd", "key"]
)
def test_a_stranger_is_refused(given):
    with pytest.raises(Unauthorized):
        proof.Verifier(KEY).check(**REQUEST, proof=given)


@pytest.mark.parametrize("shift", [-300, 300])
def test_a_proof_of_another_time_names_the_clocks(shift, monkeypatch):
    given, then = proven(), time.time() + shift
    monkeypatch.setattr(time, "time", lambda: then)
    with pytest.raises(HostError, match="clocks"):
        proof.Verifier(KEY).check(**REQUEST, proof=given)


def test_an_answer_is_bound_to_its_request_and_status():
    asked = proven()
    answer = proof.prove_answer(KEY, asked, 200)
    assert proof.answer_is_proven(KEY, asked, 200, answer)
    assert not proof.answer_is_proven(KEY, asked, 421, answer)
    assert not proof.answer_is_proven(KEY, proven(), 200, answer)
    assert not proof.answer_is_proven(b"x" * 32, asked, 200, answer)
