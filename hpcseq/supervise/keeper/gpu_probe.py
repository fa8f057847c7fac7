"""Counting a node's GPUs in a child process, since a broken driver can hang or crash its caller."""

import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal

import msgspec

from hpcseq.supervise.clock import TICK_S, AwakeClock
from hpcseq.supervise.placement import KEEPER_SIGNALS

_PROBE_S, _DYING_S = 600, 5
_CANCEL_POLL_S = 5  # every node asks the file server
_MARK = "hpcseq-probe: "  # libraries print too
_LOADED = "hpcseq-probe has loaded its library"
_REPORT = f"""
import json, os
print("\\n{_MARK}" + json.dumps(report), flush=True)
os._exit(0)
"""
TORCH = f"""
try:
    import torch
    report = dict(version=torch.__version__, build=torch.version.cuda or torch.version.hip)
    report["is_rocm"] = bool(report["build"] and not torch.version.cuda)
except Exception as error:
    report = dict(error=type(error).__name__ + ": " + str(error))
else:
    print("{_LOADED}", flush=True)
    try:
        torch.cuda.init()
        report["gpus"] = torch.cuda.device_count()
    except Exception as error:
        report["error"] = str(error)
"""
# Codes 34, 35, 803 and 804 mean a stub or a mismatched libcuda, which the environment chose.
DRIVER = """
import ctypes
try:
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
except OSError:
    report = {}
else:
    code = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    report = {"version": "driver", "gpus": count.value, "error": f"error {code}" if code else ""}
    if code in (34, 35, 803, 804):
        report = {}
"""

_is_abandoned = threading.Event()


class Report(msgspec.Struct, frozen=True):
    version: str = ""  # empty if the library did not load
    build: str | None = None  # torch's version of CUDA or ROCm
    gpus: int = 0
    error: str = ""
    is_rocm: bool = False
    end: Literal["reported", "crashed", "hung", "unkillable", "interrupted"] = "reported"


def abandon() -> None:
    """Stop any probe, now and from now on, so that the keeper can exit."""
    _is_abandoned.set()


def run(script: str, env: Mapping[str, str], is_cancelled: Callable[[], bool]) -> Report:
    """Run TORCH or DRIVER. This returns even if the probe is stuck in the kernel."""
    # Not subprocess.run, which waits without limit for the process that it has killed.
    probe = subprocess.Popen(
        [sys.executable, "-c", script + _REPORT],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    clock, asked_at, is_ending = AwakeClock(), 0.0, False
    while (now := clock.now()) < _PROBE_S and not is_ending:
        with suppress(subprocess.TimeoutExpired):
            output, _ = probe.communicate(timeout=TICK_S)
            return _report(output, probe.returncode)
        if now - asked_at >= _CANCEL_POLL_S:  # a cancel signals only ranks that have started
            asked_at, is_ending = now, is_cancelled()
        is_ending |= _is_abandoned.is_set()
    probe.kill()
    try:
        probe.wait(_DYING_S)
    except subprocess.TimeoutExpired:
        return Report(error=f"process {probe.pid} survived SIGKILL", end="unkillable")
    if is_ending:
        return Report(error="the run is ending", end="interrupted")
    return Report(error=f"no answer in {_PROBE_S} s", end="hung")


def _report(output: str, code: int) -> Report:
    for line in output.splitlines():
        if line.startswith(_MARK):
            return msgspec.json.decode(line.removeprefix(_MARK), type=Report)
    if code >= 0:  # Python did not start, or a library called exit
        last_line = output.replace(_LOADED, "").strip().rpartition("\n")[2]
        error = last_line or f"exit code {code}"
        return Report(error=error, end="crashed" if _LOADED in output else "reported")
    name = signal.strsignal(-code) or f"signal {-code}"
    # Slurm signals every process of a job, and SIGKILL comes from it or from a memory limit.
    if -code in (*KEEPER_SIGNALS, signal.SIGKILL):
        return Report(error=name, end="interrupted")
    return Report(error=name, end="crashed")
