"""Driving hpcseq as its users do: through its command line."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[1]
SHORT = ["train.steps=30", "train.log_every=1", "train.valid_every=15", "checkpoint.every=4"]
SHORT += ["train.valid_bleu_lines=0", "train.beam=1"]


def program(name, *plan):
    return ["--", sys.executable, str(REPOSITORY / "tests/programs" / f"{name}.py"), *plan]


def python(source):
    return ["--", sys.executable, "-c", source]


def until(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited event never came"
        time.sleep(0.05)
    return value


def curve(run):
    lines = Path(run["dir"], "metrics.jsonl").read_text().splitlines()
    return [{key: row[key] for key in row if key != "time"} for row in map(json.loads, lines)]


def result(run):
    """All that a finished training run must reproduce: its weights and its curve."""
    weights = Path(run["dir"], "model.safetensors").read_bytes()
    return hashlib.sha256(weights).hexdigest(), curve(run)


def _restore_terminal_signals():
    """A shell starts background commands with Ctrl-C ignored, and nohup ignores a hang-up."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


class User:
    def __init__(self, home, python=sys.executable, account=None):
        self.home, self.root, self.python = home, home / "runs", python
        self._ids = {}
        if account:
            self._ids = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        own = ("HPCSEQ_", "SLURM_", "OMP_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        self.env |= {"HPCSEQ_ROOT": str(self.root), "TEST_USER": str(home)}

    def __call__(self, *words, code=0):
        process = self.spawn(*words)
        out, err = process.communicate()
        assert process.returncode == code, out + err
        return subprocess.CompletedProcess(words, code, out, err)

    def spawn(self, *words, program=None):
        program = program or (self.python, "-m", "hpcseq")
        return subprocess.Popen(
            [*map(str, program), *map(str, words)],
            cwd=self.home,
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=_restore_terminal_signals,
            **self._ids,
        )

    def json(self, command, *words, code=0):
        return json.loads(self(command, "--json", *words, code=code).stdout)

    def run(self, *words, code=0):
        [run] = self.json("run", "--wait", *words, code=code)
        return run

    def start(self, *words):
        [run] = self.json("run", "--detach", *words)
        return run

    def status(self, run):
        return self.json("status", run["id"])[0]

    def wait(self, run, code=0):
        self("wait", run["id"], code=code)
        return self.status(run)

    def why(self, run, *fields):
        entries = self.json("why", run["id"])
        return [tuple(entry[field] for field in fields) for entry in entries] if fields else entries

    def paused(self, run, attempt=1):
        """The run's status, once a rank has reached a planned pause."""
        until(Path(run["dir"], f"paused-{attempt}").exists)
        return until(lambda: (status := self.status(run))["ranks"] and status)

    def release(self, run, attempt=1):
        Path(run["dir"], f"go-{attempt}").touch()

    def plan_faults(self, *plan):
        """For programs that know nothing of the tests' faults, but use the worker API."""
        programs = REPOSITORY / "tests/programs"
        paths = [programs / "hooked", programs, *self.env.get("PYTHONPATH", "").split()]
        self.env |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "FAULTS": " ".join(plan)}

    def pretend_gpus(self, count):
        """For programs without torch. A real CUDA build would rightly call such a node broken."""
        cuda = f"cuda = Mock(device_count=lambda: {count})"
        fake = (
            f"from unittest.mock import Mock\n__version__, version = '2', Mock(cuda='13')\n{cuda}"
        )
        self.env["PYTHONPATH"] = str(self.write("fake/torch.py", fake).parent)

    def refused(self, *words):
        """The one line that bad input gets."""
        lines = self(*words, code=2).stderr.splitlines()
        assert len(lines) == 1, lines
        return lines[0]

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def shell(self, *command):
        done = subprocess.run(
            command, env=self.env, cwd=self.home, capture_output=True, text=True, **self._ids
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def wrap(self, command, script):
        """Put a shell script in a command's place. It runs the real one as `real`."""
        real = f'real() {{ {shutil.which(command)} "$@"; }}'
        self.write(f"bin/{command}", f"#!/bin/sh\n{real}\n{script}\n").chmod(0o755)
        self.env["PATH"] = f"{self.home}/bin:{os.environ['PATH']}"

    def unwrap(self):
        self.env["PATH"] = os.environ["PATH"]

    def processes(self):
        """Every process that this user's commands led to, wherever it has got to."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_USER") == str(self.home):
                    found.append(process)
        return found

    def assert_nothing_is_left(self):
        with suppress(AssertionError):
            until(lambda: not self.processes(), timeout_s=20)
        left = self.processes()
        commands = []
        for process in left:
            with suppress(psutil.Error):
                commands.append(process.cmdline())
                process.kill()
        assert commands == []


def keeper_of(run, rank):
    return psutil.Process(run["ranks"][rank]["pid"]).parent()
