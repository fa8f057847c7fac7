import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcseq.config.schema import FATAL_CAUSES, NAN_POLICIES, Restart
from hpcseq.runs.records import Attempt, Cause, Failure, Origin
from hpcseq.supervise.coordinator.policy import MIXED_FAILURES_FACTOR, Spares, decide

PROGRESS = "progress"


def decisions(endings, policy, unsaved_s=0, from_step=0, gpus=0, **cluster):
    """Play out a run whose attempts end as given: a failure, or a pair of PROGRESS and one."""
    history, allocation, mem_mb = [], 0, 1024
    for ending in endings:
        progressed, failure = (True, ending[1]) if isinstance(ending, tuple) else (False, ending)
        attempt = Attempt(len(history) + 1, 1, str(allocation), 0, from_step, gpus)
        attempt.progressed, attempt.failure = progressed, failure
        attempt.unsaved_s, attempt.mem_mb = unsaved_s, mem_mb
        history.append(attempt)
        decision = attempt.decision = decide(history, policy, **cluster)
        mem_mb = decision.mem_mb or mem_mb
        yield decision
        if decision.action not in ("restart", "requeue"):
            return
        allocation += decision.action == "requeue"


def actions_of(endings, policy, **details):
    return " ".join(decision.action for decision in decisions(endings, policy, **details))


def fault(cause, message="", **details):
    return Failure(cause, message, **details)


def error(host="n1", origin="unknown", message="RuntimeError: odd"):
    return fault("exception", message, host=host, origin=origin)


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
        ([(PROGRESS, CRASH)] * 20, " ".join(["restart"] * 20)),
        ([CRASH, CRASH, (PROGRESS, CRASH), CRASH], "restart restart restart restart"),
        ([(PROGRESS, CRASH), CRASH, CRASH], "restart restart requeue"),
        ([(PROGRESS, fault("time_limit"))] * 20, " ".join(["requeue"] * 20)),
        ([fault("time_limit")] * 3, "requeue requeue fail"),
        ([fault("preempted")] * 9, "requeue " * 8 + "fail"),
        ([CRASH, fault("preempted"), CRASH, CRASH], "restart requeue restart fail"),
    ],
)
def test_the_table(endings, actions):
    assert actions_of(endings, POLICY) == actions


OUTSIDE = error(origin="outside")
GPU, ILLEGAL = fault("device", host="n1"), fault("signal", signal="SIGILL", host="n1")
WORKING = fault("hang", code="rank_still_working", host="n1")


@pytest.mark.parametrize(
    ("endings", "details", "actions"),
    [
        ([error(origin="program")], {}, "fail"),
        ([error(), None], {}, "restart complete"),
        ([error(), error(), error("n2")], {}, "restart requeue fail"),
        ([OUTSIDE] * 4, {}, "restart restart requeue fail"),
        ([error()] * 2, {"can_move": False}, "restart fail"),
        ([OUTSIDE] * 3, {"can_move": False}, "restart restart fail"),
        ([error(message="at 0x1f in /a"), error(message="at 0x2e in /b")], {}, "restart requeue"),
        ([error(message=text) for text in "abcde"], {}, "restart restart restart requeue fail"),
        ([error(), fault("preempted"), error()], {}, "restart requeue requeue"),
        ([(PROGRESS, error())] * 20, {"from_step": 1}, " ".join(["restart"] * 20)),
        ([(PROGRESS, error())] * 20, {}, "restart " * 15 + "fail"),
        ([(PROGRESS, error()), error()], {}, "restart requeue"),
        ([error()], {"unsaved_s": 10 * 3600}, "fail"),
        ([OUTSIDE] * 3, {"unsaved_s": 3000}, "restart restart fail"),
        ([CRASH], {"unsaved_s": 10 * 3600}, "restart"),
        ([GPU] * 5, {}, "restart requeue restart restart fail"),
        ([GPU] * 5, {"can_move": False}, "restart restart restart requeue fail"),
        ([ILLEGAL] * 2, {}, "restart requeue"),
        ([WORKING] * 3, {}, "restart requeue fail"),
        ([WORKING] * 2, {"unsaved_s": 10 * 3600}, "restart fail"),
        ([error(origin="program")] * 2, {"bad_nodes": ["n1"]}, "requeue fail"),
        ([error(origin="program")], {"bad_nodes": ["n1"], "can_move": False}, "fail"),
        ([error(origin="program")], {"bad_nodes": ["n1"], "unsaved_s": 10 * 3600}, "fail"),
        ([error(origin="program")], {"bad_nodes": ["n2"]}, "fail"),
        ([CRASH], {"bad_nodes": ["n1"]}, "requeue"),
    ],
)
def test_an_error_is_tried_in_place_and_then_on_other_nodes(endings, details, actions):
    assert actions_of(endings, Restart(), **details) == actions


def test_the_tries_pause_for_a_service_leave_its_host_and_are_named_at_the_end():
    found = list(decisions([*[OUTSIDE] * 3, error("n2", "outside")], Restart(), bad_nodes=["n9"]))
    assert [each.delay_s for each in found[:2]] == [3, 30]
    assert found[2].exclude == ["n1", "n9"]
    assert found[3].reason == "the error followed the run: 4 attempts on n1 and n2 ended this way"


@pytest.mark.parametrize("origin", ["program", "unknown", "outside"])
def test_restart_on_gives_an_error_the_whole_budget_at_any_cost(origin):
    found = actions_of([error(origin=origin)] * 5, Restart(on=["exception"]), unsaved_s=10**6)
    assert found == "restart restart restart requeue fail"


def test_without_restarts_in_place_an_error_goes_straight_to_other_nodes():
    assert actions_of([OUTSIDE] * 2, Restart(in_place=0)) == "requeue fail"


@pytest.mark.parametrize(
    ("code", "policy", "details", "asked"),
    [
        (None, Restart(max_mem="5G"), {}, [2048, 4096, 5120, "fail"]),
        (None, Restart(max_mem="8G", max_without_progress=2), {}, [2048, 4096, 8192, "fail"]),
        (None, Restart(max_mem="5G"), {"can_move": False}, ["fail"]),
        (None, Restart(max_mem="2G", on=["out_of_memory"]), {}, [2048, *["restart"] * 3]),
        ("gpu_memory", Restart(max_mem="5G"), {}, ["fail"]),
    ],
)
def test_the_hosts_memory_is_doubled_up_to_the_limit(code, policy, details, asked):
    found = decisions([fault("out_of_memory", code=code)] * 4, policy, **details)
    assert [each.mem_mb or each.action for each in found] == asked


@pytest.mark.parametrize(
    ("on_nan", "steps", "actions", "reason"),
    [
        ("fail", [7], "fail", "restart.on_nan=fail"),
        ("rollback", [7, 7], "restart fail", "the cause is in the model"),
        ("rollback", [7, 9], "restart requeue", "the hardware may be at fault"),
        ("rollback", [7, 9, 8, 6, 5], "restart requeue restart restart fail", "no progress"),
    ],
)
def test_a_replay_tells_the_models_nan_from_the_hardwares(on_nan, steps, actions, reason):
    endings = [fault("diverged", step=step, host="n1") for step in steps]
    found = list(decisions(endings, Restart(on_nan=on_nan)))
    assert " ".join(each.action for each in found) == actions
    assert reason in found[-1].reason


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
    message=st.sampled_from(["one", "another"]),
    origin=st.sampled_from(Origin.__args__),
    code=st.sampled_from([None, "gpu_held", "rank_still_working"]),
)
survivable = failures.filter(lambda failure: failure.cause != "cancelled")
pasts = st.lists(survivable | st.tuples(st.just(PROGRESS), survivable), max_size=8)
policies = st.builds(
    Restart,
    in_place=st.integers(0, 4),
    max_without_progress=st.integers(1, 4),
    on=st.sampled_from([[], list(FATAL_CAUSES)]),
    on_nan=st.sampled_from(NAN_POLICIES),
    max_mem=st.sampled_from([None, "2G", "900T"]),
)
clusters = st.fixed_dictionaries(
    {"can_move": st.booleans(), "bad_nodes": st.sets(st.sampled_from(["n1", "n2"]))}
)


@given(pasts, st.lists(survivable, min_size=12, max_size=12), policies, clusters)
def test_no_history_goes_on_for_ever_without_progress(past, future, policy, cluster):
    found = list(decisions(past + future, policy, **cluster))
    assert found[-1].action == "fail"
    assert len(found) <= len(past) + MIXED_FAILURES_FACTOR * policy.max_without_progress


@given(pasts, st.booleans(), pasts, policies)
def test_nothing_follows_a_cancel(past, progressed, future, policy):
    cancel = (PROGRESS, fault("cancelled")) if progressed else fault("cancelled")
    found = list(decisions([*past, cancel, *future], policy))
    assert len(found) <= len(past) + 1
    assert found[-1].action == ("cancel" if len(found) > len(past) else "fail")


KILLED = fault("out_of_memory", signal="SIGKILL", host="n1")
GPU_FULL = fault("out_of_memory", code="gpu_memory", host="n1")
GPU_HELD = fault("out_of_memory", code="gpu_held", origin="outside", host="n1")
TOO_LARGE = "Tried to allocate 90.00 GiB. GPU 0 has a total capacity of 80.00 GiB"
NO_HANDLE = fault("exception", "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when")
XLA_FULL = fault("exception", "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying")


@pytest.mark.parametrize(
    ("endings", "details", "outcomes"),
    [
        ([KILLED, KILLED], {}, "alone fail"),
        ([GPU_FULL, GPU_FULL], {}, "alone fail"),
        ([GPU_HELD, None], {}, "alone complete"),
        ([fault("device", code="gpu_busy", host="n1"), None], {}, "alone complete"),
        ([GPU_FULL, (PROGRESS, fault("time_limit")), GPU_FULL], {}, "alone requeue fail"),
        ([GPU_FULL, None], {"unsaved_s": 10**5}, "alone complete"),
        ([fault("out_of_memory", code="over_mem_limit")], {}, "fail"),
        ([fault("out_of_memory", TOO_LARGE, code="gpu_memory")], {}, "fail"),
        ([NO_HANDLE, NO_HANDLE], {}, "alone fail"),
        ([XLA_FULL, None], {}, "alone complete"),
        ([fault("exception", "KeyError: 'lr'")], {}, "fail"),
        ([GPU_FULL], {"gpus": 0}, "fail"),
        ([GPU_FULL], {"pack": 1}, "fail"),
        ([CRASH, None], {}, "restart complete"),
    ],
)
def test_a_packed_run_that_lacked_memory_gets_one_try_alone(endings, details, outcomes):
    made = list(decisions(endings, POLICY, **{"pack": 2, "gpus": 1} | details))
    assert " ".join(each.code or each.action for each in made) == outcomes
    assert not any(each.exclude for each in made)


@pytest.mark.parametrize("failure", [KILLED, GPU_FULL, GPU_HELD])
@pytest.mark.parametrize("policy", [POLICY, Restart(on=["out_of_memory"])])
def test_a_run_that_goes_on_alone_has_all_its_tries_left(failure, policy):
    def made(pack):
        found = decisions([failure] * 20, policy, gpus=1, pack=pack)
        return [(each.action, each.reason, each.delay_s) for each in found]

    assert made(pack=2)[1:] == made(pack=1)


def with_spares(endings, ready, policy=POLICY):
    """Play out a run on n1 to n3. Each ending is a failure, and the nodes that lack a keeper."""
    history, hosts, ready, found = [], ["n1", "n2", "n3"], ready.split(), []
    for failure, lost in endings:
        history.append(Attempt(len(history) + 1, 1, "1.0", 0, 0, failure=failure))
        decision = decide(history, policy, spares=Spares(ready, hosts, lost.split()))
        history[-1].decision, replaced = decision, decision.replaced
        hosts = [replaced.get(host, host) for host in hosts]
        ready = [host for host in ready if host not in replaced.values()]
        swaps = [f"{old}>{new}" for old, new in replaced.items()]
        found.append(" ".join([decision.action, *swaps, *decision.exclude]))
    return found


def silent(host):
    return fault("node_lost", host=host, peer="n1"), host


def crash(host):
    return fault("signal", signal="SIGSEGV", host=host), ""


@pytest.mark.parametrize(
    ("endings", "ready", "expected"),
    [
        ([silent("n2")], "s1", ["restart n2>s1"]),
        ([silent("n2")], "", ["requeue n2"]),
        ([(fault("node_lost", host="n1"), "n1")], "s1", ["requeue"]),
        ([(fault("device", host="n3", broken_host=True), "")], "s1", ["restart n3>s1"]),
        ([(fault("device", host="n1", broken_host=True), "")], "s1", ["requeue n1"]),
        ([(silent("n2")[0], "n2 n3")], "s1 s2", ["restart n2>s1 n3>s2"]),
        ([(silent("n2")[0], "n2 n3")], "s1", ["requeue n2"]),
        ([(crash("n1")[0], "n3")], "s1", ["restart n3>s1"]),
        ([(fault("preempted"), "n3")], "s1", ["requeue"]),
        ([(fault("exception", host="n2"), "n3")], "s1", ["fail"]),
        # The first node, which saw each of them fall silent, is not suspected for that.
        (
            [silent("n2"), silent("s1"), silent("n3")],
            "s1 s2",
            ["restart n2>s1", "restart s1>s2", "requeue n2 s1 n3"],
        ),
        # Repeated blame, after which the new nodes have all of `restart.in_place` again.
        (
            [crash("n2")] * 3 + [crash("n3")] * 3,
            "s1",
            ["restart", "restart", "restart n2>s1", "restart", "restart", "requeue n2 n3"],
        ),
        (
            [(error("n2"), ""), (error("n2"), ""), (error("s1"), "")],
            "s1 s2",
            ["restart", "restart n2>s1", "fail"],
        ),
    ],
)
def test_spares_replace_the_nodes_that_a_requeue_would_leave(endings, ready, expected):
    assert with_spares(endings, ready, Restart(in_place=2, max_without_progress=9)) == expected


def test_a_spare_does_not_extend_the_budget():
    endings = [silent("n2"), silent("n3"), silent("s1")]
    assert with_spares(endings, "s1 s2 s3")[-1] == "fail"
