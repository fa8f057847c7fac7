"""A large just-in-time checkpoint goes through the keepers' memory, and still reaches the disk."""

import json
import os
from pathlib import Path

import psutil
import pytest

from hpcseq.runs.folder import RunFolder
from tests.harness import User, curve, keeper_of, python, until
from tests.supervise.keeper.containers import hiding

# It has 12 MB of state, and logs a hash of all of it. Its plan is ATTEMPT:RANK:STEP:ACTION, where
# step 0 is the moment before the Loop is made.
LARGE = """
import os, sys, time, zlib, torch, torch.distributed as dist, hpcseq
from pathlib import Path
from torch import nn
from hpcseq.worker import published_before

hpcseq.join()
run, attempt = Path(os.environ["HPCSEQ_RUN_DIR"]), os.environ["HPCSEQ_ATTEMPT"]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1000, 1000), nn.BatchNorm1d(1000), nn.Dropout())
optimizer = torch.optim.Adam(model.parameters())
is_seeded = "seeded" in sys.argv  # it then needs nothing from a rank that is lost with its keeper
if is_seeded:
    model[1].eval()

def act(step):
    here = f"{attempt}:{dist.get_rank()}:{step}:"
    for action in (word.removeprefix(here) for word in sys.argv if word.startswith(here)):
        if action == "die":
            os.kill(os.getpid(), 9)
        if action == "raise":
            raise NameError("a mistake")
        if action == "ecc":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        if action == "kill_keeper":
            os.kill(os.getppid(), 9)
            time.sleep(60)
        if action == "nan":
            model[0].weight.grad.fill_(torch.nan)
        if action == "unplug":
            Path(os.environ["HPCSEQ_SCRATCH"], "memory").unlink()
        if action == "pause":
            (run / f"paused-{attempt}").touch()
            while not (run / f"go-{attempt}").exists():
                time.sleep(0.01)

act(0)
print("published:", published_before("note"), flush=True)
torch.manual_seed(dist.get_rank())
loop = hpcseq.Loop(model=model, optimizer=optimizer, replicated=True, randomness=not is_seeded)
if attempt == "1":
    with loop.publish("note") as path:
        path.write_text("early")
if "epochs" in sys.argv:
    def steps():
        for _ in loop.epochs(3):
            optimizer.param_groups[0]["lr"] /= 2
            yield from (loop.step for _ in loop.batches(range(4)))
else:
    steps = lambda: loop.steps(12)
for step in steps():
    if is_seeded:
        torch.manual_seed(100 * step + dist.get_rank())
    optimizer.zero_grad()
    model(torch.randn(4, 1000)).pow(3).mean().backward()
    dist.barrier()
    act(step)
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    hashes = torch.tensor(sum(zlib.crc32(t.numpy()) for t in model.state_dict().values()))
    dist.all_reduce(hashes)
    loop.log(hashes=hashes)
    if "scored" in sys.argv:
        loop.score(abs(step - 2))
"""
TWO = ["resources.procs_per_node=2"]
TWO_NODES = ["cluster=slurm", "resources.nodes=2", "resources.procs_per_node=1"]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The curve of an undisturbed run."""
    user, curves = User(tmp_path_factory.mktemp("expected")), {}

    def of(*words, ranks=2):
        if (words, ranks) not in curves:
            settings = [f"name=on{ranks}", f"resources.procs_per_node={ranks}"]
            run = user.run(*settings, *python(LARGE), *words)
            curves[words, ranks] = curve(run)
        return curves[words, ranks]

    return of


def folder(run):
    return RunFolder(Path(run["dir"]))


def log(run, attempt):
    logs = Path(run["dir"], "attempts", str(attempt)).glob("rank-*.log")
    return "".join(path.read_text() for path in logs)


def resumed_from(run):
    logs = (log(run, attempt) for attempt in folder(run).attempt_numbers()[1:])
    return [int((text.partition("resuming from step ")[2] or "0").split()[0]) for text in logs]


def events(run, attempt, name):
    lines = folder(run).events_file(attempt).read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == name]


def valid_steps(run):
    checkpoints = folder(run).checkpoints
    return [step for step in checkpoints.steps() if not checkpoints.damage(step)]


def warnings(run):
    return [(each.attempt, each.kind) for each in folder(run).warnings.read()]


def holds_memory(process):
    links = []
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        if os.path.lexists(path):
            links.append(os.path.realpath(path))
    return "memfd:checkpoint" in " ".join([*links, Path(f"/proc/{process.pid}/maps").read_text()])


def fill_disk_for(keeper):
    """Make the keeper's large writes fail. Its ranks come from the fork server, with no limit."""
    keeper.rlimit(psutil.RLIMIT_FSIZE, (9 << 20, psutil.RLIM_INFINITY))


def start_with_full_disk(user, *words, rank=0):
    """Start a run whose plan pauses in attempt 1, and whose keeper then cannot write behind."""
    run = user.start(*words)
    keeper = keeper_of(user.paused(run), rank)
    fill_disk_for(keeper)
    user.release(run)
    return run, keeper


def test_a_step_is_loaded_from_memory_and_then_written_and_freed(user, expected):
    run = user.start(*TWO, *python(LARGE), "epochs", "1:1:7:die", "2:1:10:pause")
    status = user.paused(run, attempt=2)
    until(lambda: events(run, 2, "write_behind_ended"))
    ranks = [psutil.Process(rank["pid"]) for rank in status["ranks"]]
    until(lambda: not any(map(holds_memory, [*ranks, *(rank.parent() for rank in ranks)])))
    assert valid_steps(run) == [6]
    user.release(run, attempt=2)
    assert (resumed_from(user.wait(run)), curve(run)) == ([6], expected("epochs"))
    assert "saved step 6 to memory" in log(run, 1)
    assert "published: b'early'" in log(run, 2)
    [began] = events(run, 2, "write_behind_began")
    assert (began["step"], began["host"]) == (6, status["ranks"][0]["host"])
    first, second = folder(run).attempts()
    assert (first.progressed, second.from_step, warnings(run)) == (True, 6, [])


def test_faults_before_the_step_is_durable_lose_nothing_and_a_full_disk_is_told(user, expected):
    plan = ["1:1:4:pause", "1:1:4:die", "2:1:0:die", "3:1:4:die", "4:0:8:pause", "4:0:8:die"]
    run, keeper = start_with_full_disk(user, *TWO, *python(LARGE), *plan)
    user.paused(run, attempt=4)
    until(lambda: (4, "not_durable") in warnings(run))
    assert "File too large" in until(lambda: folder(run).warnings.read()[-1].detail)
    assert (valid_steps(run), holds_memory(keeper)) == ([], True)
    user.release(run, attempt=4)  # now the other keeper gets a newer step
    assert (resumed_from(user.wait(run)), curve(run)) == ([0, 3, 3, 7], expected())
    assert (valid_steps(run)[-1], warnings(run)) == (12, [])


@pytest.mark.parametrize(
    ("settings", "plan", "decisions"),
    [
        (["restart.in_place=1"], ["2:1:0:die"], ["restart", "requeue"]),
        pytest.param([], ["2:1:0:raise"], ["restart", "fail"], marks=pytest.mark.slow),
    ],
    ids=["requeue", "fail"],
)
def test_a_step_reaches_the_disk_before_the_allocation_ends(user, settings, plan, decisions):
    words = [*TWO, *settings, *python(LARGE), "1:1:7:die", *plan]
    run = user.run(*words, code=int("fail" in decisions))
    assert [decision for (decision,) in user.why(run, "decision")] == decisions
    assert "saved step 6 to memory" in log(run, 1)
    assert valid_steps(run)[0] == 6
    assert events(run, 2, "write_behind_ended")[0]["time"] <= events(run, 2, "closed")[0]["time"]


@pytest.mark.slow
def test_a_cancel_before_the_ranks_have_loaded_the_step_keeps_it(user, expected):
    run = user.start(*TWO, *python(LARGE), "1:1:7:die", "2:1:0:pause")
    user.paused(run, attempt=2)
    user("cancel", run["id"])
    until(lambda: folder(run).attempt(2).decision)
    assert valid_steps(run) == [6]
    user("resume", run["id"], "--wait")
    assert (resumed_from(run), curve(run)) == ([0, 6], expected())


@pytest.mark.slow
def test_a_last_step_that_cannot_be_written_fails_the_run(user):
    source = LARGE.replace("loop.steps(12)", "loop.steps(12 if attempt == '1' else 6)")
    run, _ = start_with_full_disk(user, *TWO, *python(source), "1:1:7:pause", "1:1:7:die")
    assert user.wait(run, code=1)["state"] == "failed"
    assert "step 6 could not be written from memory" in user.why(run, "message")[-1][0]


@pytest.mark.slow
def test_a_step_that_is_lost_with_its_keeper_is_told_and_trained_again(user, expected):
    plan = ["1:0:7:pause", "1:0:7:die", "2:0:9:pause"]
    run, keeper = start_with_full_disk(user, *TWO, *python(LARGE), *plan, rank=1)
    user.paused(run, attempt=2)
    keeper.kill()
    assert (resumed_from(user.wait(run)), curve(run)) == ([6, 0], expected())
    assert warnings(run) == [(2, "step_lost")]


@pytest.mark.slow
def test_a_lost_step_is_not_told_if_a_later_one_is_saved(user, expected):
    plan = ["seeded", "1:0:7:pause", "1:0:7:die", "2:1:7:pause", "2:1:9:kill_keeper"]
    run, keeper = start_with_full_disk(user, *TWO, *python(LARGE), *plan, rank=1)
    user.paused(run, attempt=2)
    keeper.suspend()  # so that its write is still awaited when it dies
    user.release(run, attempt=2)
    assert (resumed_from(user.wait(run)), curve(run)) == ([6, 8], expected("seeded"))
    assert warnings(run) == []


@pytest.mark.slow
def test_a_step_that_dies_with_all_keepers_of_a_cancelled_run_is_told_at_the_resume(user, expected):
    plan = ["1:1:7:pause", "1:1:7:die", "2:0:9:pause"]
    run, keeper = start_with_full_disk(user, *TWO, *python(LARGE), *plan)
    user.paused(run, attempt=2)
    until(lambda: (2, "not_durable") in warnings(run))
    keeper.suspend()
    folder(run).request_cancel(1)
    keeper.kill()
    assert user.wait(run, code=1)["state"] == "cancelled"
    user("resume", run["id"], "--wait")
    assert (resumed_from(run), curve(run)) == ([6, 0], expected())
    assert warnings(run) == [(2, "step_lost")]


@pytest.mark.slow
def test_a_divergence_is_replayed_from_a_step_that_is_only_in_memory(user, expected):
    plan = ["1:1:7:pause", "1:1:7:die", "2:0:9:nan"]
    run, _ = start_with_full_disk(user, *TWO, "restart.on_nan=rollback", *python(LARGE), *plan)
    assert (resumed_from(user.wait(run)), curve(run)) == ([6, 6], expected())
    assert "the last finite checkpoint is that of step 6" in user.why(run, "message")[1][0]


@pytest.mark.slow
def test_a_keeper_that_has_lost_its_coordinator_writes_the_step_by_itself(user, expected):
    run = user.start(*TWO, *python(LARGE), "seeded", "1:0:7:pause")
    keeper_of(user.paused(run), 0).kill()
    assert (resumed_from(user.wait(run)), curve(run)) == ([6], expected("seeded"))
    assert "saved step 6 to memory" in log(run, 1)


@pytest.mark.parametrize(
    "words",
    [
        ["resources.mem=100M", *python(LARGE)],
        pytest.param([*python(LARGE), "1:0:0:unplug"], marks=pytest.mark.slow),
    ],
    ids=["no room", "an older keeper"],
)
def test_a_step_that_no_keeper_would_hold_goes_to_the_disk(user, expected, words):
    run = user.run(*TWO, *words, "1:1:7:die")
    assert "saved step 6 before stopping" in log(run, 1)
    assert (resumed_from(run), curve(run)) == ([6], expected())


@pytest.mark.slow
def test_ranks_that_cannot_reach_the_memory_wait_for_the_disk(user, expected):
    run = user.run(*TWO, "checkpoint.deadline=20s", *python(LARGE), "1:1:7:die", "2:0:0:unplug")
    assert "they wait for the disk" in log(run, 2)
    assert (resumed_from(run), curve(run), warnings(run)) == ([6], expected(), [])


@pytest.mark.slow
def test_ranks_that_go_back_to_an_older_step_fence_the_write_behind(user, expected):
    plan = ["1:1:7:pause", "1:1:7:die", "2:0:0:unplug", "2:1:3:pause", "2:1:3:die"]
    words = [*TWO, "checkpoint.deadline=8s", *python(LARGE), *plan]
    run, keeper = start_with_full_disk(user, *words)
    user.paused(run, attempt=2)
    keeper.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    user.release(run, attempt=2)
    assert (resumed_from(user.wait(run)), curve(run)) == ([0, 2], expected())
    assert (6 in valid_steps(run), warnings(run)) == (False, [(2, "step_lost")])


def test_another_node_gets_the_step_from_a_peer_and_writes_it_if_the_first_cannot(
    slurm_user, expected
):
    plan = ["1:0:7:pause", "1:0:7:die", "2:0:9:pause"]
    run, _ = start_with_full_disk(slurm_user, *TWO_NODES, *python(LARGE), *plan, rank=1)
    hosts = [rank["host"] for rank in slurm_user.paused(run, attempt=2)["ranks"]]
    until(lambda: len(events(run, 2, "write_behind_ended")) == 2)
    writes = [(each["host"], "error" in each) for each in events(run, 2, "write_behind_ended")]
    assert (writes, valid_steps(run)) == ([(hosts[1], True), (hosts[0], False)], [6])
    slurm_user.release(run, attempt=2)
    assert (resumed_from(slurm_user.wait(run)), curve(run), warnings(run)) == ([6], expected(), [])


@pytest.mark.slow
def test_another_node_writes_its_copy_when_the_writer_is_lost(slurm_user, expected):
    plan = ["1:0:7:pause", "1:0:7:die", "2:0:7:pause"]  # the write waits for the first step
    run, keeper = start_with_full_disk(slurm_user, *TWO_NODES, *python(LARGE), *plan, rank=1)
    status = slurm_user.paused(run, attempt=2)
    keeper.kill()
    assert (resumed_from(slurm_user.wait(run)), curve(run)) == ([6, 6], expected())
    assert events(run, 2, "write_behind_ended")[-1]["host"] == status["ranks"][0]["host"]
    assert warnings(run) == []


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["preempted", "time_limit"])
def test_a_job_that_is_ending_writes_the_step_while_its_ranks_are_stuck(
    on_own_cluster, expected, cause
):
    user = on_own_cluster("KillWait=5")
    run = user.start(*TWO_NODES, "resources.time=1h", *python(LARGE), "1:1:7:die", "2:1:7:pause")
    user.paused(run, attempt=2)
    if cause == "preempted":
        user.shell("sbatch", "-p", "high", "-N", "3", "--exclusive", "--wrap", "true")
    else:
        job = user.shell("squeue", "--me", "-h", "-o%A")
        user.shell("scontrol", "update", f"JobId={job}", "TimeLimit=1")
        until(lambda: user.shell("squeue", "--me", "-h", "-tPENDING"))
        user.shell("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert (resumed_from(user.wait(run)), curve(run), warnings(run)) == ([6, 6], expected(), [])
    assert user.why(run, "cause")[1] == (cause,)
    if cause == "preempted":  # within Slurm's grace time, at whose end the job requeues itself
        assert (
            events(run, 2, "write_behind_began")[0]["time"] < events(run, 2, "requeue")[0]["time"]
        )


@pytest.mark.slow
def test_the_ranks_of_a_node_share_the_copy_that_it_receives(slurm_user, expected):
    nodes = ["cluster=slurm", "resources.nodes=2", "resources.procs_per_node=2"]
    run = slurm_user.run(*nodes, *python(LARGE), "1:3:7:die")
    assert "to memory" in log(run, 1) and "wait for the disk" not in log(run, 2)
    assert (resumed_from(run), curve(run)) == ([6], expected(ranks=4))


@pytest.mark.slow
def test_ranks_in_containers_get_the_memory_too(user, expected):
    run = user.run(*TWO, hiding(user, "/tmp", "/var/tmp"), *python(LARGE), "1:0:7:die")
    assert "to memory" in log(run, 1) and "wait for the disk" not in log(run, 2)
    assert (resumed_from(run), curve(run)) == ([6], expected())


@pytest.mark.slow
def test_a_spare_gets_the_step_from_a_peer(slurm_user, expected):
    run = slurm_user.run(*TWO_NODES, "resources.spare_nodes=1", *python(LARGE), "1:1:7:ecc")
    assert [rank["host"] for rank in run["ranks"]] == ["n1", "n3"]
    assert "to memory" in log(run, 1) and "wait for the disk" not in log(run, 2)
    assert events(run, 1, "write_behind_began") == []
    assert (resumed_from(run), curve(run)) == ([6], expected())


@pytest.mark.slow
def test_the_write_behind_prunes_all_but_the_best_step(user):
    plan = ["scored", "1:1:7:die", "2:1:8:pause"]
    run = user.start(*TWO, "checkpoint.keep=1", "checkpoint.every=4", *python(LARGE), *plan)
    user.paused(run, attempt=2)
    until(lambda: events(run, 2, "write_behind_ended"))
    assert valid_steps(run) == [2, 6]
    user.release(run, attempt=2)
    assert valid_steps(user.wait(run)) == [2, 12]
