"""The places where the soak's runs train. After a failure the runs are kept for inspection."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

CLUSTER = Path(__file__).resolve().parents[2] / "slurm/cluster"
TEND_EVERY_S = 10


class ThisMachine:
    config = ("resources.procs_per_node=2", "restart.hang_after=4s")
    outages = ()

    def __init__(self, root):
        self.root = root

    def hpcseq(self, *words):
        return ["env", f"HPCSEQ_ROOT={self.root}", sys.executable, "-m", "hpcseq", *words]

    def signal(self, host, pid, signum):
        try:
            os.kill(pid, signum)
        except ProcessLookupError:
            return False
        return True

    def tend(self):
        pass


class SeparateHosts(ThisMachine):
    # With this `hang_after`, a keeper too may be silent for ten seconds.
    config = ("cluster=slurm", "resources.nodes=2", "restart.hang_after=10s")

    def __init__(self, root):
        super().__init__(root)
        self.tended = time.monotonic()
        self.outages = {
            "cut cable": lambda host, _: self.undone("cut", "heal", host),
            "cut between two nodes": lambda host, peer: self.undone("cut", "heal", host, peer),
            "power loss": lambda host, _: self.undone("power-off", "power-on", host),
            "file server stalls for a node": lambda host, _: self.undone("stall", "unstall", host),
            "file server stalls": lambda *_: self.undone("stall", "unstall"),
        }

    def hpcseq(self, *words):
        return [CLUSTER, "on", "login", *super().hpcseq(*words)]

    def signal(self, host, pid, signum):
        # After a reboot the pid may be another program's.
        script = f"grep -qz ^HPCSEQ_ROOT= /proc/{pid}/environ && kill -{signum:d} {pid}"
        kill = [CLUSTER, "on", host, "sh", "-c", script]
        return subprocess.run(kill, capture_output=True).returncode == 0

    def file_clients(self):
        """Return each node's FUSE process, through which it reaches the shared folder."""
        found = {}
        for pid_file in Path(os.environ["HPCSEQ_CLUSTER"]).glob("hosts/n*/pid"):
            children = psutil.Process(int(pid_file.read_text())).children()
            found[pid_file.parent.name] = next(each for each in children if each.name() == "bindfs")
        return found

    def tend(self):
        """Reboot drained nodes, as an operator would. A long cut can leave a node drained."""
        if time.monotonic() - self.tended > TEND_EVERY_S:
            for node in cluster("on", "login", "sinfo", "-hN", "-plow", "-tdrain", "-o%N").split():
                cluster("power-off", node)
                cluster("on", "login", "scontrol", "update", f"NodeName={node}", "State=RESUME")
                cluster("power-on", node)
            self.tended = time.monotonic()

    @contextmanager
    def undone(self, do, undo, *hosts):
        cluster(do, *hosts)
        try:
            yield
        finally:
            cluster(undo, *hosts)


def cluster(*words):
    return subprocess.run([CLUSTER, *words], check=True, text=True, stdout=subprocess.PIPE).stdout


@contextmanager
def this_machine():
    folder = Path(tempfile.mkdtemp(prefix="hpcseq-soak-"))
    yield ThisMachine(folder / "runs")
    shutil.rmtree(folder)


@contextmanager
def separate_hosts():
    folder = os.environ["HPCSEQ_CLUSTER"] = tempfile.mkdtemp(prefix="hpcseq-soak-")
    shown = filter(os.path.isdir, {sys.prefix, sys.base_prefix, *sys.path})
    shared = cluster(
        "up", "--slurm", "26.05", *(word for path in shown for word in ("--show", path))
    )
    try:
        yield SeparateHosts(Path(shared.strip(), "runs"))
    except BaseException:
        print(f"the cluster stays up; `HPCSEQ_CLUSTER={folder} {CLUSTER} down` removes it")
        raise
    cluster("down")
