"""Time a lost node's replacement by a spare, against a requeue, on a Slurm with default timings.

python benchmarks/spares.py

Both times run from the coordinator's noticing the loss to the end of the next step. The node's
keeper is killed, and its slurmd lives. That favours the requeue, which after a power loss would
also wait until Slurm has set the node down. No other job is in the queue.
"""

import json
import os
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
TARGET, SPARE_TRIALS = 1 / 10, 3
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


def recovery_s(name, spares):
    keys = [f"name={name}", "cluster=slurm", "resources.nodes=2", f"resources.spare_nodes={spares}"]
    started = hpcseq("run", "--json", "--detach", *keys, "--", sys.executable, "-c", TRAINING)
    run = RunFolder(Path(json.loads(started)[0]["dir"]))
    until(lambda: first_step_at(run, 1))
    await_idle_fork_servers(run, 2 + spares)
    psutil.Process(run.attempt(1).ranks[1].keeper_pid).kill()
    stepped_at = until(lambda: first_step_at(run, 2))
    hpcseq("cancel", run.id)
    until(lambda: not subprocess.check_output(["squeue", "-h"]))
    decided = run.attempt(1).decision.action
    if decided != ("restart" if spares else "requeue"):
        sys.exit(f"with {spares} spares, the decision was {decided}")
    events = map(json.loads, run.events_file(1).read_text().splitlines())
    return stepped_at - next(each["time"] for each in events if each["event"] == "keeper_lost")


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
            spare = [recovery_s(f"spare{trial}", spares=1) for trial in range(SPARE_TRIALS)]
            requeue_s = recovery_s("requeue", spares=0)
        finally:
            subprocess.run([SANDBOX, "down"])
    spare_s = statistics.median(spare)
    spread = f"{min(spare):.2f} to {max(spare):.2f}"
    print(f"on a spare  {spare_s:.2f} s (median of {len(spare)}, {spread})")
    print(f"requeued    {requeue_s:.1f} s")
    verdict = "met" if spare_s <= TARGET * requeue_s else "MISSED"
    print(f"ratio       1/{requeue_s / spare_s:.0f}; the target of 1/{1 / TARGET:.0f} is {verdict}")


if __name__ == "__main__":
    main()
