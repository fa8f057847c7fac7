import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcseq.config.schema import FATAL_CAUSES, Restart
from hpcseq.runs.records import Attempt, Cause, Failure
from hpcseq.supervise.coordinator.policy import MIXED_FAILURES_FACTOR, decide

PROGRESS = "progress"


def decisions(endings, policy):
    """Play out a run whose attempts end as given: a failure, or a pair of PROGRESS and one."""
    history, allocation = [], 0
    for ending in endings:
        progressed, failure = (True, ending[1]) if isinstance(ending, tuple) else (False, ending)
        attempt = Attempt(len(history) + 1, 1, str(allocation), 0, 0)
        attempt.progressed, attempt.failure = progressed, failure
        history.append(attempt)
        decision = decide(history, policy)
        yield decision
        if decision.action not in ("restart", "requeue"):
            return
        allocation += decision.action == "requeue"


def fault(cause, **details):
    return Failure(cause, "", **details)


CRASH = fault("signal", signal="SIGSEGV", step=7, host="n1")
POLICY = Restart(in_place=2, max_without_progress=3)


@pytest.mark.parametrize(
    ("endings", "actions"),
    [
        ([None], "complete"),
        ([fault("cancelled")], "cancel"),
        *[([fault(cause)], "fail") for cause in FATAL_CAUSES],
        *[([fault(cause)], "restart") for cause in ("signal", "hang", "device", "network")],
        *[([fault(cause)], "requeue") for cause in ("node_lost", "preempted", "time_limit")],
        ([fault("device", broken_host=True)], "requeue"),
        ([CRASH] * 3, "restart restart fail"),
        ([(PROGRESS, CRASH)] * 5, "restart restart requeue restart restart"),
        ([CRASH, CRASH, (PROGRESS, CRASH), CRASH], "restart restart requeue restart"),
        ([(PROGRESS, fault("time_limit"))] * 20, " ".join(["requeue"] * 20)),
        ([fault("time_limit")] * 3, "requeue requeue fail"),
        ([fault("preempted")] * 9, "requeue " * 8 + "fail"),
        ([CRASH, fault("preempted"), CRASH, CRASH], "restart requeue restart fail"),
    ],
)
def test_the_table(endings, actions):
    assert " ".join(decision.action for decision in decisions(endings, POLICY)) == actions


@pytest.mark.parametrize("cause", sorted(set(Cause.__args__) - {"cancelled"}))
def test_restart_never_allows_one_attempt(cause):
    [decision] = decisions([fault(cause)] * 2, Restart(enabled=False, on=list(FATAL_CAUSES)))
    assert decision.action == "fail"


@pytest.mark.parametrize(
    ("cause", "action"),
    [("signal", "restart"), ("time_limit", "fail"), ("preempted", "fail"), ("cancelled", "cancel")],
)
def test_a_run_that_cannot_save_gets_no_further_allocation(cause, action):
    attempt = Attempt(1, 1, "0", 0, 0, progressed=True, cannot_save=True, failure=fault(cause))
    assert decide([attempt], POLICY).action == action


def test_only_a_crash_at_one_step_is_called_deterministic():
    *_, same = decisions([CRASH] * 3, POLICY)
    *_, varied = decisions([fault("signal", step=step) for step in (3, 4, 5)], POLICY)
    assert "all at step 7: the failure is deterministic" in same.reason
    assert varied.action == "fail"
    assert "deterministic" not in varied.reason


def test_restarts_back_off_until_the_run_advances():
    endings = [CRASH] * 9 + [(PROGRESS, CRASH)]
    found = decisions(endings, Restart(in_place=99, max_without_progress=99))
    assert [decision.delay_s for decision in found] == [0, 1, 2, 4, 8, 16, 32, 60, 60, 0]


def test_a_host_is_excluded_once_blamed_twice_or_broken():
    endings = [CRASH, fault("hang", host="n2"), CRASH, fault("device", host="n3", broken_host=True)]
    found = decisions(endings, Restart(in_place=0))
    assert [decision.exclude for decision in found] == [[], [], ["n1"], ["n1", "n3"]]


def test_a_silent_host_is_avoided_at_once_and_one_that_all_fall_silent_to_comes_first():
    endings = [fault("node_lost", host=host, peer="n1") for host in ("n2", "n3")]
    assert [each.exclude for each in decisions(endings, POLICY)] == [["n2"], ["n1", "n2", "n3"]]


failures = st.builds(
    fault,
    st.sampled_from(Cause.__args__),
    signal=st.sampled_from([None, "SIGSEGV", "SIGKILL"]),
    step=st.none() | st.integers(0, 3),
    host=st.sampled_from([None, "n1", "n2"]),
    broken_host=st.booleans(),
)
survivable = failures.filter(lambda failure: failure.cause != "cancelled")
pasts = st.lists(survivable | st.tuples(st.just(PROGRESS), survivable), max_size=8)
policies = st.builds(
    Restart,
    in_place=st.integers(0, 4),
    max_without_progress=st.integers(1, 4),
    on=st.just(list(FATAL_CAUSES)),
)


@given(pasts, st.lists(survivable, min_size=12, max_size=12), policies)
def test_no_history_goes_on_for_ever_without_progress(past, future, policy):
    found = list(decisions(past + future, policy))
    assert found[-1].action == "fail"
    assert len(found) <= len(past) + MIXED_FAILURES_FACTOR * policy.max_without_progress


@given(pasts, st.booleans(), pasts, policies)
def test_nothing_follows_a_cancel(past, progressed, future, policy):
    cancel = (PROGRESS, fault("cancelled")) if progressed else fault("cancelled")
    found = list(decisions([*past, cancel, *future], policy))
    assert len(found) <= len(past) + 1
    assert found[-1].action == ("cancel" if len(found) > len(past) else "fail")
