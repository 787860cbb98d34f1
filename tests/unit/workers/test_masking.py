import base64
import json
import re
import string
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet_workers.masking import MASK, Masker, Masks

SECRETS = st.text(string.ascii_letters + string.digits + "/+-_ ", min_size=12, max_size=40).filter(
    lambda text: len(text.strip()) >= 12
)
NOISE = st.text("#%!~\n\r", max_size=30).map(str.encode)
CUTS = st.lists(st.integers(0, 200), max_size=12).map(sorted)
MANY = Masks(f"{number:03}-is-secret" for number in range(300))
ENCODINGS = [
    str.encode,
    lambda text: base64.b64encode(text.encode()),
    lambda text: base64.urlsafe_b64encode(text.encode() + b"\n"),
    lambda text: text.encode().hex().encode(),
    lambda text: quote(text, safe="").encode(),
    lambda text: b"\r\n".join(text.encode()[at : at + 5] for at in range(0, len(text), 5)),
]


def masked(masks, data, cuts=()):
    """At each cut the masker is saved and made anew, as at a freeze."""
    shown, masker = b"", Masker(masks)
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        shown += masker.feed(data[start:end])
        masker = Masker(masks, masker.state)
    return shown + masker.flush()


@given(SECRETS, st.sampled_from(ENCODINGS), NOISE, NOISE, CUTS)
def test_at_most_its_first_bytes_show_however_it_is_encoded_and_cut(secret, encode, before, after, cuts):
    encoded = encode(secret)
    shown = masked(Masks([secret]), before + b"<" + encoded + b">" + after, cuts)
    assert shown.startswith(before + b"<")
    assert shown.endswith(b">" + after)
    inside = shown[len(before) + 1 : -len(after) - 1]
    assert MASK in inside
    assert len(inside.replace(MASK, b"").translate(None, b"\r\n")) <= (11 if b"\n" in encoded else 3)


@given(SECRETS, st.binary(max_size=5), st.binary(max_size=5))
def test_it_is_found_inside_longer_base64_at_any_offset(secret, before, after):
    assert MASK in masked(Masks([secret]), base64.encodebytes(before + secret.encode() + after))


@given(st.text("abc\n", max_size=120), CUTS)
def test_output_without_a_secret_passes_unchanged(text, cuts):
    assert masked(Masks(["abcabcabZ"]), text.encode(), cuts) == text.encode()


def test_only_what_could_begin_a_secret_is_held_back():
    masker = Masker(Masks(["sk-live-0123456789"]))
    assert [masker.feed(data) for data in (b"prompt> ", b"sk-li", b"ght")] == [b"prompt> ", b"", b"sk-light"]


def test_endless_line_breaks_after_a_beginning_hold_bounded_memory():
    masker = Masker(Masks(["sk-live-0123456789"]))
    masker.feed(b"sk-live-01234")
    for _ in range(20):
        masker.feed(b"\n" * 65536)
        assert len(masker.state.held) < 400_000


@pytest.mark.parametrize("shown", ["{hello}", "}", '"type": "service"'])
def test_short_parts_of_a_json_secret_are_left_alone_and_long_values_are_not(shown):
    masks = Masks([json.dumps({"t": "service", "key": "0123456789abcdefghij"}, indent=2)])
    assert (masks.text(shown), masks.text("key=0123456789abcdefghij")) == (shown, "key=***")


def test_a_finished_line_is_not_held_for_a_short_start_and_the_password_of_a_url_is_masked():
    masks = Masks(["postgres://app:hunter%402@db.test/x"])
    assert Masker(masks).feed(b"backend=postgres\n") == b"backend=postgres\n"
    assert masks.text("password=hunter@2") == "password=***"


def test_the_public_parts_of_a_credentials_file_are_left_alone():
    public = {"project_id": "acme-analytics-prod", "token_uri": "https://login.example.test/token"}
    key = "-----BEGIN PRIVATE KEY-----\n" + "A1" * 20 + "\n-----END PRIVATE KEY-----\n"
    masks = Masks([json.dumps({**public, "private_key": key, "password": "Xk3vP9"}, indent=2)])
    honest = json.dumps(public, indent=2) + "-----BEGIN PRIVATE KEY-----"
    assert (masks.text(honest), masks.text("A1" * 20 + " Xk3vP9")) == (honest, "*** ***")


@given(CUTS)
def test_a_short_value_is_found_only_within_a_line(cuts):
    counting = b"".join(b"%d\n" % number for number in range(1, 40))
    assert masked(Masks(["123456"]), counting + b"123\r\n456\n", cuts) == counting + b"123\r\n456\n"
    shown = masked(Masks(["123456"]), b"12\n123456\n1234\n123456", cuts)
    assert re.fullmatch(rb"12\n1?2?3?\*\*\*\n1234\n1?2?3?\*\*\*", shown)


@given(st.text("ab\n", max_size=60), CUTS)
def test_a_short_value_is_found_in_exactly_the_lines_that_have_it(text, cuts):
    shown = masked(Masks(["aababb"]), text.encode(), cuts).decode()
    for line, result in zip(text.split("\n"), shown.split("\n"), strict=True):
        assert ("***" in result, "aababb" in result) == ("aababb" in line, False)


def test_a_short_value_is_found_in_wrapped_base64_and_with_its_own_line_breaks():
    assert MASK in masked(Masks(["123456"]), base64.encodebytes(bytes(54) + b"123456"))
    assert masked(Masks(["abc\ndef"]), b"<abc\r\ndef>") == b"<***>"


@given(st.integers(0, 299), NOISE, CUTS)
def test_each_of_many_values_is_found(number, before, cuts):
    shown = masked(MANY, before + b"<%03d-is-secret>" % number, cuts)
    assert (shown.startswith(before + b"<"), shown.endswith(b"***>"), b"-" in shown) == (True, True, False)
