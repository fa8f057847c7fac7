"""Time a lost node's replacement by a spare, against a requeue, on a Slurm with default timings.

python benchmarks/spares.py

Each time runs from the coordinator's noticing the loss to the end of the next step, which follows a
checkpoint's loading. A node is lost in two ways: its processes are killed, or they fall silent as
after a power loss. The slower of the two is held against the target, and a miss exits with 1.

The requeue follows a kill, with the node's slurmd alive and no other job in the queue. That favours
it: after a power loss it would also wait until Slurm has set the node down.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from hpcseq.runs import metrics
from hpcseq.runs.folder import RunFolder

SANDBOX = Path(__file__).resolve().parents[1] / "slurm/sandbox"
TARGET = 1 / 10
TRIALS = {"killed": 3, "silent": 1}  # silence takes a minute to count as a loss
# The sandbox shortens these. The values are the defaults in slurm.conf's manual.
DEFAULTS = [
    "SchedulerParameters=sched_interval=60,bf_interval=30,batch_sched_delay=3,sched_min_interval=2",
    "KillWait=30",
    "SlurmdTimeout=300",
    "MessageTimeout=10",
]
TRAINING = """
import time
import torch
import hpcseq

hpcseq.join()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.Adam(model.parameters())
loop = hpcseq.Loop(model=model, optimizer=optimizer, replicated=True)
for step in loop.steps(10**6):
    loss = model(torch.randn(32, 64)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    time.sleep(0.02)
    optimizer.step()
    loop.log(loss=loss)
"""


def until(condition, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            sys.exit("the run did not get on")
        time.sleep(0.2)
    return value


def hpcseq(*words):
    return subprocess.check_output([sys.executable, "-m", "hpcseq", *words], text=True)


def first_step_at(run, number):
    """Return when this attempt logged its first step, or None if it has not."""
    if number not in run.attempt_numbers():
        return None
    started = run.attempt(number).started
    return next((r["time"] for r in metrics.read(run.metrics_file) if r["time"] > started), None)


def await_idle_fork_servers(run, count):
    """Wait until every node has made its imports, as it has long before a real loss."""

    def cpu_times():
        found = []
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error):
                is_server = process.info["name"] == "hpcseq-forksrv"
                if is_server and process.environ().get("HPCSEQ_RUN_DIR") == str(run.dir):
                    found.append(sum(process.cpu_times()[:2]))
        return found

    def are_idle():
        before = cpu_times()
        time.sleep(1.5)
        return len(before) == count and before == cpu_times()

    until(are_idle)


def recovery_s(name, spares, loss):
    keys = [f"name={name}", "cluster=slurm", "resources.nodes=2", f"resources.spare_nodes={spares}"]
    command = ["checkpoint.every=50", "--", sys.executable, "-c", TRAINING]
    run = RunFolder(
        Path(json.loads(hpcseq("run", "--json", "--detach", *keys, *command))[0]["dir"])
    )
    until(run.checkpoints.last_step)
    await_idle_fork_servers(run, 2 + spares)
    keeper = psutil.Process(run.attempt(1).ranks[1].keeper_pid)
    node = [keeper, *keeper.children(recursive=True)]
    try:
        send(node, signal.SIGSTOP if loss == "silent" else signal.SIGKILL)
        stepped_at = until(lambda: first_step_at(run, 2))
    finally:
        send(node, signal.SIGKILL)
    hpcseq("cancel", run.id)
    until(lambda: not subprocess.check_output(["squeue", "-h"]))
    check(run.attempt(1), run.attempt(2), spares)
    events = map(json.loads, run.events_file(1).read_text().splitlines())
    return stepped_at - next(each["time"] for each in events if each["event"] == "keeper_lost")


def send(processes, signum):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


def check(lost, resumed, spares):
    """Exit unless the run came back in the way that was to be timed."""
    if (resumed.allocation == lost.allocation) != bool(spares):
        sys.exit(f"with {spares} spares, the decision was {lost.decision.action}")
    if spares and resumed.ranks[1].host in [rank.host for rank in lost.ranks]:
        sys.exit("no spare took the lost node's place")
    if resumed.failure.cause != "cancelled" or not resumed.from_step:
        sys.exit("the second attempt did not go on from a checkpoint")


def main():
    with tempfile.TemporaryDirectory(prefix="hpcseq-") as folder:
        sandbox = Path(folder, "slurm")
        os.environ["HPCSEQ_SANDBOX"], os.environ["HPCSEQ_ROOT"] = str(sandbox), f"{folder}/runs"
        os.environ["SLURM_CONF"] = str(sandbox / "slurm.conf")
        Path(folder, "project").mkdir()
        os.chdir(Path(folder, "project"))
        credentials = f"AuthInfo=socket={sandbox}/munge.sock"  # which expire after 120 s by default
        subprocess.check_output([SANDBOX, "up", *DEFAULTS, credentials])
        try:
            on_a_spare = {
                loss: [recovery_s(f"{loss}{trial}", 1, loss) for trial in range(trials)]
                for loss, trials in TRIALS.items()
            }
            requeue_s = recovery_s("requeue", 0, "killed")
        finally:
            subprocess.run([SANDBOX, "down"])
    for loss, times in on_a_spare.items():
        each = ", ".join(f"{seconds:.2f}" for seconds in times)
        print(f"on a spare, {loss}  {statistics.median(times):.2f} s (median of {each})")
    print(f"requeued            {requeue_s:.1f} s")
    ratio = max(map(statistics.median, on_a_spare.values())) / requeue_s
    verdict = "met" if ratio <= TARGET else "MISSED"
    print(f"ratio               1/{1 / ratio:.1f}; the target of 1/{1 / TARGET:.0f} is {verdict}")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
