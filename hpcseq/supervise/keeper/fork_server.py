"""The keeper's end of a standby, which `startup/hpcseq_fork_server.py` forks off the first rank."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hpcseq.ipc import variables

_FORK_S = 120  # it may first have to import what the last rank did


def suits(command: Sequence[str], cwd: str) -> bool:
    """Only Python itself, or a Python script: the lines of a shell script must run every time."""
    if sys.platform != "linux":
        return False
    if re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        return True
    with suppress(OSError), Path(cwd, shutil.which(command[0]) or command[0]).open("rb") as file:
        return bool(re.match(rb"#!.*python", file.readline(500)))
    return False


class ForkServer:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._ours, self.theirs = socket.socketpair()
        self._ours.setblocking(False)
        self._journal = tempfile.TemporaryFile()  # noqa: SIM115
        self._heard: dict[str, int] = {}

    @property
    def offer(self) -> dict[str, str]:
        """For the environment of the first rank, which must also inherit `theirs`."""
        journal = f"/proc/{os.getpid()}/fd/{self._journal.fileno()}"
        offer = {"keeper": os.getpid(), "socket": self.theirs.fileno(), "journal": journal}
        return {variables.FORK_SERVER: json.dumps(offer | {"skipped": None})}

    def pid(self) -> int | None:
        """None until it has come into being."""
        with suppress(OSError):
            self._hear(self._ours.recv(4096))
        return self._heard.get("standby")

    async def fork(self, environment: Mapping[str, str], log: Path) -> int | None:
        """The pid of a new rank, which is this process's child. None if there is no standby."""
        if not self.pid():
            return None
        loop = asyncio.get_running_loop()
        changed = dict(environment.items() - self._environment.items())
        order = json.dumps({"environment": changed, "log": str(log)})
        with suppress(OSError, asyncio.TimeoutError):
            await loop.sock_sendall(self._ours, f"{order}\n".encode())
            while "rank" not in self._heard:
                if not (said := await asyncio.wait_for(loop.sock_recv(self._ours, 4096), _FORK_S)):
                    break
                self._hear(said)
        return self._heard.pop("rank", None)

    def dismiss(self) -> None:
        if pid := self.pid():
            with suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:  # still ours, so the pid is no stranger's
                    os.killpg(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
        for resource in (self._ours, self.theirs, self._journal):
            resource.close()

    def _hear(self, said: bytes) -> None:
        self._heard |= {what: int(pid) for what, pid in re.findall(r"(\w+) (\d+)", said.decode())}
