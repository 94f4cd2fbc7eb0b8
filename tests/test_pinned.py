"""Seeds and saved states must go on meaning what they did in release 0.2.1."""

import pytest
from pinned import CALLS, CASES, assert_same, record, record_call, recorded, resume


def test_every_recording_has_its_case():
    assert recorded("loaders").keys() == CASES.keys()
    assert recorded("calls").keys() == CALLS.keys()


@pytest.mark.parametrize("name", CASES)
def test_a_loader_yields_the_pinned_samples(name, device):
    case = CASES[name]
    case.assert_same(record(case, device)["steps"], recorded("loaders")[name]["steps"])


@pytest.mark.parametrize("name", CASES)
def test_a_pinned_state_yields_the_rest(name, device):
    case, pinned = CASES[name], recorded("loaders")[name]
    rest = pinned["steps"][case.saved_after :]
    assert rest
    case.assert_same(resume(case, pinned["state"], device), rest)


@pytest.mark.parametrize("name", CALLS)
def test_a_direct_call_gives_the_pinned_pixels(name):
    assert_same(record_call(CALLS[name]), recorded("calls")[name], rare_levels=CALLS[name].rare_levels)
