"""Measure what hpcseq adds to a step of a model with a thousand tensors.

    python benchmarks/step.py [--device cuda]

Three jobs of two DDP ranks are alive at once: one under `hpcseq run` with `Loop(replicated=True)`,
and two of the bare script under torchrun, which never import hpcseq. They take turns of a few
steps, in shuffled order, so that the machine's drift falls on all alike. Two controls show what the
method resolves: one bare job against the other, and the same with 1% of busy waiting planted.

A step is the forward pass, the backward pass and the AdamW update of a deep and narrow transformer,
and a wait of 0.1 s that stands for a GPU.
"""

import argparse
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import chain
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import NamedTuple

WAIT_S, TURN_STEPS, WARM_UP_TURNS, PLANTED, TARGET = 0.1, 4, 2, 0.01, 1.02
HPCSEQ = ["hpcseq", "run", "resources.procs_per_node=2", "--", sys.executable]
TORCHRUN = ["torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def train(options):
    """Be one rank: take a turn whenever the driver says so."""
    import torch
    import torch.distributed as dist
    from torch import nn

    driver, is_cuda = Client(options.driver), options.device == "cuda"
    if is_cuda and torch.cuda.device_count() == 1:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ |= {"NCCL_HOSTID": f"host-of-rank-{os.environ['RANK']}", "LOCAL_RANK": "0"}
        os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    if is_bare := "HPCSEQ_ATTEMPT" not in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if is_cuda else "cpu"
        if is_cuda:
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if is_cuda else "gloo")
    else:
        import hpcseq

        os.environ["HPCSEQ_GPUS"] = str(int(is_cuda))
        device = hpcseq.join()

    torch.manual_seed(0)
    width = options.width
    layers = nn.Sequential(
        *(
            nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True, norm_first=True)
            for _ in range(options.layers)
        )
    )
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    if is_bare:
        assert "hpcseq" not in sys.modules
        steps = range(1, 10**9)
    else:
        steps = hpcseq.Loop(model=model, optimizer=optimizer, replicated=True).steps(10**9)

    driver.send([each.numel() for each in model.parameters()])
    between_s, ended = 0, time.perf_counter()
    for step in steps:
        between_s += time.perf_counter() - ended
        if (step - 1) % TURN_STEPS == 0:
            if is_cuda:
                torch.cuda.synchronize()
            driver.send(between_s / TURN_STEPS)
            between_s, planted_s = 0, driver.recv()
            if planted_s is None:
                break
        inputs = torch.randn(2, 16, width, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs)
        time.sleep(WAIT_S)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ended = time.perf_counter()
        while time.perf_counter() < ended + planted_s:
            pass
    dist.destroy_process_group()


class Turn(NamedTuple):
    step_s: float
    between_s: float  # from an update to the next step, on the slower rank


class Job:
    """Two ranks, which wait between their turns."""

    def __init__(self, launcher):
        self.folder = Path(tempfile.mkdtemp())
        self.listener, self.ranks = Listener(str(self.folder / "driver")), []
        script, driver = shutil.copy(__file__, self.folder), f"--driver={self.listener.address}"
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *launcher, script, *sys.argv[1:], driver],
                cwd=self.folder,
                env=os.environ | {"HPCSEQ_ROOT": "runs", "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            self.process.terminate()
            print((self.folder / "log").read_text(), file=sys.stderr)
        else:
            self._send(None)
        self.process.wait()
        self.listener.close()
        shutil.rmtree(self.folder)

    def connect(self):
        """Wait until the ranks are ready for a turn, and return the sizes of the parameters."""
        signal.alarm(120)  # a rank that fails at its start never connects
        self.ranks = [self.listener.accept() for _ in range(2)]
        sizes, _ = self._receive()[0], self._receive()
        signal.alarm(0)
        return sizes

    def take_turn(self, planted_s=0):
        start = time.perf_counter()
        self._send(planted_s)
        between_s = max(self._receive())
        return Turn((time.perf_counter() - start) / TURN_STEPS, between_s)

    def _send(self, value):
        for rank in self.ranks:
            rank.send(value)

    def _receive(self):
        return [rank.recv() for rank in self.ranks]


def measure(seconds):
    """Start the jobs, and return the sizes of the parameters and each side's turns."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(each)) for each in (TORCHRUN, TORCHRUN, HPCSEQ)]
        sizes, *_ = [job.connect() for job in jobs]
        bare, twin, ours = jobs
        bare_s = []
        for _ in range(WARM_UP_TURNS):
            ours.take_turn()
            bare_s += [bare.take_turn().step_s, twin.take_turn().step_s]
        sides = {"bare": bare, "twin": twin, "planted": twin, "hpcseq": ours}
        turns = {name: [] for name in sides}
        while time.monotonic() < deadline or len(turns["bare"]) < 2:
            planted_s = PLANTED * statistics.median(bare_s)
            for name in random.sample(list(sides), len(sides)):
                turns[name].append(sides[name].take_turn(planted_s if name == "planted" else 0))
            bare_s.append(turns["bare"][-1].step_s)
    return sizes, turns


def trimmed_mean(values):
    """Return the mean of the middle three fifths, which a stall of the machine does not move."""
    cut = len(values) // 5
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def compare(label, turns, baselines, bare_s):
    """Print what a side adds to the bare steps of the same rounds, and return the ratio's range."""
    rounds = [
        [own.step_s - each.step_s for each in theirs]
        for own, *theirs in zip(turns, *baselines, strict=True)
    ]
    samples = (random.choices(rounds, k=len(rounds)) for _ in range(4000))  # a bootstrap
    means = sorted(trimmed_mean(list(chain(*sample))) for sample in samples)
    added, low, high = trimmed_mean(list(chain(*rounds))), means[100], means[-101]
    between_s = statistics.fmean(turn.between_s for turn in turns)
    print(
        f"{label:18} {1 + added / bare_s:.3f} x ({1 + low / bare_s:.3f} to {1 + high / bare_s:.3f})"
        f"  {added * 1e3:+6.2f} ms ({low * 1e3:+.2f} to {high * 1e3:+.2f})"
        f"  between steps, untrimmed: {between_s * 1e3:.2f} ms"
    )
    return 1 + low / bare_s, 1 + high / bare_s


def report(sizes, turns):
    bare, twin = turns["bare"], turns["twin"]
    bare_s = trimmed_mean([turn.step_s for turn in bare + twin])
    print(
        f"{len(sizes):,} parameter tensors, {sum(sizes):,} parameters, "
        f"{12 * sum(sizes) / 1e6:.1f} MB with AdamW's moments\n"
        f"a bare step takes {bare_s * 1e3:.1f} ms; {len(bare)} rounds of {TURN_STEPS} steps a side;"
        " trimmed means, with 95% confidence intervals"
    )
    low, high = compare("bare against bare", twin, [bare], bare_s)
    is_resolved = low <= 1 <= high
    low, high = compare(f"a planted {PLANTED:.0%}", turns["planted"], [bare, twin], bare_s)
    is_resolved &= 1 < low <= 1 + PLANTED <= high
    low, high = compare("hpcseq", turns["hpcseq"], [bare, twin], bare_s)
    print(f"the controls {'pass' if is_resolved else 'FAIL: this run does not resolve 1%'}")
    verdict = "met" if high <= TARGET else "missed" if low > TARGET else "inside the interval"
    print(f"target, at most {TARGET} x: {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--layers", type=int, default=84, help="each has 12 parameter tensors")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=540, help="for the whole measurement")
    parser.add_argument("--driver", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.driver:
        train(options)
    else:
        signal.signal(signal.SIGALRM, lambda *_: sys.exit("the ranks did not start"))
        report(*measure(options.seconds))


if __name__ == "__main__":
    main()
