"""Programs of known appetite. This process is their keeper, except where the test says `user`."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hpcseq.runs.folder import RunFolder
from hpcseq.supervise.keeper.usage.processes import CpuMeter, Descendants, stat
from hpcseq.supervise.keeper.usage.sampler import UsageSampler
from tests.harness import python, until
from tests.supervise.keeper import containers

PRELUDE = """
import mmap, os, signal, sys, time
def fill(mb): return b"x" * (mb << 20)
def burn(seconds):
    while time.process_time() < seconds: pass
def touch(pages): return sum(pages[::4096])
def fork(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid
def ready(*kept):
    os.write(1, b"ready\\n")
    sys.stdin.read()
"""


def sampled(source, is_enough, processes=1, held_mb=0):
    """Sample a program once its processes are `ready`, until a sample `is_enough`."""

    async def keep():
        samples = []
        sampler = UsageSampler(
            Descendants(), lambda: None, 2, None, samples.append, lambda: held_mb << 20
        )
        command, pipe = [sys.executable, "-c", PRELUDE + source], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as rank:
            for _ in range(processes):
                assert await asyncio.to_thread(rank.stdout.readline)
            following = asyncio.create_task(sampler.follow())
            await asyncio.to_thread(until, lambda: any(map(is_enough, samples)), 60)
            following.cancel()
        return samples

    return asyncio.run(keep())


def peak_mb(samples):
    return max(each.peak_mb for each in samples)


def test_what_forks_share_counts_once_and_what_they_add_counts_for_each():
    source = "data = fill(120)\nfor _ in range(4): fork(lambda: ready(fill(20)))\nready()"
    assert 200 <= peak_mb(sampled(source, lambda used: used.mem_mb >= 200, processes=5)) < 260


def test_shared_memory_counts_once():
    source = "pages = mmap.mmap(-1, 100 << 20)\ntouch(pages)\n"
    source += "for _ in range(3): fork(lambda: ready(touch(pages)))\nready()"
    assert 100 <= peak_mb(sampled(source, lambda used: used.mem_mb >= 100, processes=4)) < 160


def test_a_mapped_file_does_not_count(tmp_path):
    if "tmpfs" in subprocess.getoutput(f"stat -f -c %T {tmp_path}"):
        pytest.skip("the files of tmpfs are memory")
    with (tmp_path / "data").open("wb") as file:
        file.truncate(100 << 20)
    source = f"file = open('{file.name}', 'r+b')\npages = mmap.mmap(file.fileno(), 0)\n"
    assert peak_mb(sampled(source + "ready(touch(pages))", lambda used: used.mem_mb)) < 40


def test_a_peak_between_two_samples_is_seen():
    samples = sampled("fill(100)\nready()", lambda used: used.mem_mb)
    assert samples[-1].mem_mb < 40
    assert 95 <= peak_mb(samples) < 140


def test_a_rank_that_only_waits_for_docker_says_so():
    source = "with open('/proc/self/comm', 'w') as name: name.write('docker')\nready()"
    assert sampled(source, lambda used: used.is_hidden)[-1].is_hidden


def test_children_that_nobody_waits_for_keep_their_time():
    source = "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\nready()"
    command, pipe = [sys.executable, "-c", PRELUDE + source], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        parent = stat(process.pid)._replace(cpu_s=1)
    assert not stat(os.getpid()).ignores_children
    meter = CpuMeter()
    meter.add({1: parent, 2: parent._replace(parent=1, cpu_s=5)})
    meter.add({1: parent._replace(cpu_s=2)})
    assert meter.seconds == 7


def used_by(run, attempt=1):
    return RunFolder(Path(run["dir"])).resource_use(attempt)


def test_a_short_run_in_a_container_counts_its_children_that_have_ended(user):
    child = user.write("child.py", PRELUDE + "fill(150)\nburn(0.4)")
    script = f"{sys.executable} {child}; {sys.executable} {child}; true"
    use = used_by(user.run(containers.hiding(user, "/mnt"), "--", "sh", "-c", script))
    assert 140 <= use.peak_mem_mb < 200
    assert 0.75 <= use.cpu_cores * use.seconds < 3
    assert (use.cpus >= 1, use.gpu_util, use.gpu_mem_mb) == (True, None, None)


def test_each_attempt_has_its_own_figures_even_if_it_is_killed(user):
    source = """
if os.environ["HPCSEQ_ATTEMPT"] == "1":
    done, tell = os.pipe()
    fork(lambda: (burn(1), os.write(tell, b"!"), signal.pause()))
    os.read(done, 1)
    os.kill(os.getpid(), signal.SIGKILL)
fill(150)
"""
    run = user.run(*python(PRELUDE + source))
    first, second = used_by(run, 1), used_by(run, 2)
    assert RunFolder(Path(run["dir"])).attempt(2).ranks[0].warm
    assert first.cpu_cores * first.seconds >= 0.95 > second.cpu_cores * second.seconds
    assert first.peak_mem_mb < 140 <= second.peak_mem_mb < 220


@pytest.mark.slow
def test_the_record_is_written_while_the_run_goes_on_and_a_node_is_the_sum_of_its_ranks(slurm_user):
    user, keys = slurm_user, ["cluster=slurm", "resources.nodes=2", "resources.procs_per_node=2"]
    run = user.start(*keys, *python(PRELUDE + "a = fill(100); signal.pause()"))
    use = until(lambda: (use := used_by(run)) and use.peak_mem_mb >= 200 and use)
    user("cancel", run["id"])
    assert use.peak_mem_mb < 280


@pytest.mark.slow
def test_a_data_loaders_workers_do_not_multiply_the_data(user):
    source = """
import torch, pathlib
data = torch.ones(400, 1 << 18)
loader = torch.utils.data.DataLoader(data, num_workers=4)
while not pathlib.Path(os.environ["HPCSEQ_RUN_DIR"], "attempts/1/usage.json").exists():
    sum(batch.sum() for batch in loader)
sum(batch.sum() for batch in loader)
"""
    assert 400 < used_by(user.run(*python(PRELUDE + source))).peak_mem_mb < 1200


def test_a_packed_run_is_killed_for_holding_more_than_its_memory(user):
    keys = ["cluster.pack=2", "resources.mem=64M", "restart=never"]
    run = user.run(*keys, *python(PRELUDE + "data = fill(100); signal.pause()"), code=1)
    [(cause, rank, message)] = user.why(run, "cause", "rank", "message")
    assert (cause, rank) == ("out_of_memory", 0)
    assert "more than resources.mem=64M" in message


def test_a_checkpoint_in_the_keepers_memory_counts_once_while_the_ranks_map_it():
    unmapped = sampled("ready()", lambda used: True, held_mb=200)
    source = "pages = mmap.mmap(-1, 200 << 20); touch(pages); ready(pages)"
    mapped = sampled(source, lambda used: True, held_mb=200)
    assert 200 < unmapped[0].mem_mb < 230
    assert 100 < mapped[0].mem_mb < 130  # the node's other rank reports the other half
