from contextlib import closing
from types import SimpleNamespace

import pytest

from sandfleet.models.spec.units import MIB
from sandfleet_store.log_format import STDOUT
from sandfleet_workers.attempt.host_state import HostState
from sandfleet_workers.attempt.jobs.output import JobOutput
from sandfleet_workers.attempt.secrets import AttemptSecrets, OpenedSecret, StartRefused
from sandfleet_workers.masking import Masks

SECRET = "sk-live-0123456789"


def run(folder, max_log, data, state=None):
    with closing(JobOutput(SimpleNamespace(log_size=0), None, None, folder, max_log * MIB)) as output:
        output.begin(Masks([SECRET]), state)
        for chunk in data:
            output.write(STDOUT, chunk)
        return output.state()


def test_a_resume_under_a_smaller_log_limit_shows_no_secret(tmp_path):
    before = run(tmp_path, 2, [b"." * (MIB + 1)])
    after = run(tmp_path, 1, [f"{SECRET}...".encode()], before)
    assert (after.sizes, after.tails, after.truncated) == (before.sizes, before.tails, True)


def test_a_resume_under_a_larger_log_limit_does_not_go_on_in_the_middle_of_a_secret(tmp_path):
    before = run(tmp_path, 1, [b"." * MIB, SECRET[:5].encode()])
    after = run(tmp_path, 2, [SECRET[5:].encode()], before)
    assert (after.sizes, after.tails) == (before.sizes, before.tails)


def given(*values, minter=None):
    return AttemptSecrets(
        [OpenedSecret(SimpleNamespace(minter=minter), value, value) for value in values], values
    )


def test_a_stored_value_is_masked_however_many_follow_it():
    state = HostState()
    state.remember(given(SECRET))
    for start in range(0, 6400, 64):
        state.remember(given(*(f"token-{number}" for number in range(start, start + 64)), minter="tokens"))
    assert (state.masked[0], state.masked[-1], len(state.masked)) == (SECRET, "token-6399", 4096)


def test_a_value_that_could_not_be_masked_is_refused_and_the_vm_still_opens_without_it():
    state = HostState(masked=[f"value-{number}" for number in range(4096)])
    with pytest.raises(StartRefused, match="than can be masked"):
        state.remember(given(SECRET))
    state.remember(given())
    assert (state.masked[0], len(state.masked)) == ("value-0", 4096)


def test_a_state_that_was_stored_without_a_word_of_checkouts_has_no_list_of_them():
    old = HostState.model_validate_json("{}")
    states = HostState(), old
    assert [HostState.model_validate_json(s.model_dump_json()).lists_checkouts for s in states] == [
        True,
        False,
    ]
