"""Driving slurm/cluster, and hpcseq from its login host."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests import harness
from tests.conftest import lacking
from tests.harness import REPOSITORY, User

CLUSTER = REPOSITORY / "slurm/cluster"
TWO_NODES = ["cluster=slurm", "resources.nodes=2"]
PREEMPT = ["sbatch", "-p", "high", "-N", "3", "--exclusive", "-o", "/dev/null", "--wrap", "true"]
# Longer than a test waits for anything, so that a slow machine cannot hide a stale read.
CACHE_S = 300
_TOOLS = ("slurmctld", "ip", "bindfs", "patchelf")


def until(condition, timeout_s=180):
    """The harness's, for long waits whose every look starts processes."""
    return harness.until(lambda: condition() or time.sleep(0.5), timeout_s)


def own_program(name, *words):
    return ["--", sys.executable, str(Path(__file__).parent / "programs" / f"{name}.py"), *words]


def hosts_of(status):
    return [rank["host"] for rank in status["ranks"]]


def fetch(part):
    """The folder of one of slurm/fetch's downloads."""
    done = subprocess.run([REPOSITORY / "slurm/fetch", part], capture_output=True, text=True)
    if done.returncode:
        lacking(done.stderr)
    return Path(done.stdout.strip())


class LoginUser(User):
    """Runs commands on the login host. Paths that the test itself opens show the server's files."""

    def __init__(self, home, cluster):
        super().__init__(home)
        self.cluster = cluster
        self.env["HPCSEQ_CLUSTER"] = str(cluster.dir)

    def spawn(self, *words, program=None, host="login"):
        program = program or (self.python, "-m", "hpcseq")
        return super().spawn(*words, program=(CLUSTER, "on", host, *program))

    def shell(self, *command, host="login"):
        return super().shell(CLUSTER, "on", host, *command)

    def release(self, run, attempt=1):
        # The ranks' hosts remember that the mark is absent, unless they make it themselves.
        for host in hosts_of(self.paused(run, attempt)):
            self.shell("touch", Path(run["dir"], f"go-{attempt}"), host=host)

    def job(self, run, field):
        return self.shell("squeue", "-h", "-t", "all", "-j", run["job_id"], "-O", field)

    def await_empty_queue(self):
        until(lambda: not self.shell("squeue", "-h"))


class Cluster:
    """Call it with what slurm/cluster takes."""

    def __init__(self, folder):
        self.dir, self.shared = folder, folder / "shared"
        self.operator = User(folder)
        self.operator.env["HPCSEQ_CLUSTER"] = str(folder)

    def __call__(self, *words):
        return self.operator.shell(CLUSTER, *map(str, words))

    @contextmanager
    def user(self):
        user = LoginUser(Path(tempfile.mkdtemp(prefix="home-", dir=self.shared)), self)
        try:
            yield user
        finally:
            _print_ends(self.dir.glob("logs/slurmctld.log"), user.root.rglob("*.log"))
            _print_ends(user.root.rglob("*.out"), user.root.rglob("attempt.json"))


def _print_ends(*groups):
    """pytest shows this if the test has failed, when the files are gone."""
    for path in (path for group in groups for path in sorted(group)):
        print(f"--- {path}", *path.read_text(errors="replace").splitlines()[-40:], sep="\n")


@contextmanager
def separate_hosts(*words, slurm="installed"):
    """A cluster, given what `slurm/cluster up` takes."""
    if os.getuid():
        lacking("only root can make separate hosts")
    if not all(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in _TOOLS):
        lacking(f"one of {_TOOLS} is missing; slurm/install installs them, or says how")
    if slurm != "installed":
        fetch(f"slurm-{slurm}")
    options = ["--slurm", slurm, "--cache", CACHE_S]
    for folder in filter(os.path.isdir, {sys.prefix, sys.base_prefix, *sys.path}):
        options += ["--show", folder]
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="hpcseq-")))
    try:
        cluster("up", *options, *words)
        yield cluster
    finally:
        cluster("down")
    cluster.operator.assert_nothing_is_left()
