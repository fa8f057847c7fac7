"""A program that is to stop gets one signal, the one that it asked for."""

import os
import signal
import sys

import pytest

from tests.harness import keeper_of, python

PROGRAM = """
import os, pathlib, signal, sys, time
got, batches = [], iter([0, 1] * 9)
signal.signal(signal.Signals[sys.argv[1]], lambda signum, _: got.append(signum))
if sys.argv[2:]:
    import torch
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
next(batches)
pathlib.Path(os.environ["HPCSEQ_RUN_DIR"], "paused-" + os.environ["HPCSEQ_ATTEMPT"]).touch()
while not got:
    time.sleep(0.01)
time.sleep(float(os.environ.get("SAVING_S", 0.5)))
print("saving after", len([next(batches) for _ in range(9)]), "more batches")
pathlib.Path("got").write_text(" ".join(signal.Signals(signum).name for signum in got))
"""


def paused(user, name, *words, line="exec {}"):
    user.write("train.py", PROGRAM)
    script = line.format(f"{sys.executable} train.py {name}")
    return user.paused(user.start(f"restart.stop_signal={name}", *words, "--", "sh", "-c", script))


def signals_after(user, run):
    user.wait(run, code=1)
    return (user.home / "got").read_text()


@pytest.mark.parametrize(
    ("name", "line"), [("SIGTERM", "exec {}"), ("SIGUSR1", "{} with-a-loader; echo done")]
)
def test_when_slurm_ends_the_job_the_program_saves_on_one_signal(slurm_user, name, line):
    slurm_user.env["SAVING_S"] = "2.5"  # longer than a keeper waits for Slurm's signal
    run = paused(slurm_user, name, "cluster=slurm", line=line)
    slurm_user.shell("scancel", run["job_id"])
    assert signals_after(slurm_user, run) == name


def test_a_sigterm_that_only_the_keeper_got_is_passed_on(slurm_user):
    run = paused(slurm_user, "SIGTERM", "cluster=slurm", "restart=never")
    keeper_of(run, 0).terminate()
    assert signals_after(slurm_user, run) == "SIGTERM"


def test_the_keeper_spares_what_forwards_the_signal_and_what_the_save_needs(user):
    run = paused(user, "SIGTERM", line="timeout 900 {} with-a-loader | tee train.log")
    user("cancel", run["id"])
    assert signals_after(user, run) == "SIGTERM"
    assert (user.home / "train.log").read_text() == "saving after 9 more batches\n"


def test_a_sigterm_for_the_program_alone_still_kills_one_that_saves_on_another_signal(user):
    run = paused(user, "SIGUSR1", "restart=never")
    os.kill(run["ranks"][0]["pid"], signal.SIGTERM)
    assert user.why(user.wait(run, code=1), "signal") == [("SIGTERM",)]


def test_a_shielded_program_can_terminate_a_child_that_it_has_only_just_forked(user):
    source = """
import multiprocessing, signal
signal.signal(signal.SIGUSR1, print)
for _ in range(20):
    child = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
    child.start(), child.terminate(), child.join(30)
    assert child.exitcode == -signal.SIGTERM
"""
    user.run("restart.stop_signal=SIGUSR1", *python(source))
