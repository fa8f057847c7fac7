"""Starting a keeper's ranks: forked from its fork server if it has one, and otherwise cold.

The fork server is a copy of the first rank's Python that has imported the libraries and run none of
the program. `startup/hpcseq_fork_server.py` is its code, and `ForkServer` here the keeper's end.
"""

import asyncio
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hpcseq.config.schema import Config
from hpcseq.ipc import variables
from hpcseq.runs.folder import RunFolder
from hpcseq.supervise.keeper import environment, open_files
from hpcseq.supervise.keeper.terminal import Terminal

_OOM_SCORE = Path("/proc/self/oom_score_adj")
_FORK_S = 120  # the fork server may first have to import what the last rank did
_JOURNAL_BYTES = 1 << 18  # read at a time, so that any line fits in a message


class Starter:
    """Starts one rank in each attempt, and keeps the fork server between them."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        self._run, self._config = run, config
        self._open_files = open_files.limits_for_ranks(config.cluster.setup)
        self._fork_server: ForkServer | None = None
        self.was_warm = False  # whether the fork server forked the last rank
        # On a spare node, until its fork server starts: its variables, and what it is to import.
        self._spare_env: dict[str, str] | None = None
        self._spare_imports: list[str] = []
        self._is_spare = True  # until it is asked for a rank

    def fork_server_pid(self) -> int | None:
        return self._fork_server.pid() if self._fork_server else None

    def new_imports(self) -> list[str]:
        """Return what the ranks' journal has gained, as `messages.Imported` has it."""
        return self._fork_server.new_imports() if self._fork_server else []

    def stand_by(self, env: dict[str, str]) -> None:
        """Start a fork server without a rank, as soon as another node's rank has started one.

        Only that shows that the command will stop before its program. `python -I` would not.
        """
        self._spare_env = env
        self._feed_spare_server()

    def preload(self, entry: str) -> None:
        """Have a spare's fork server make an import that another node's rank has made."""
        self._spare_imports.append(entry)
        self._feed_spare_server()

    def _feed_spare_server(self) -> None:
        if not (self._is_spare and self._spare_env and self._spare_imports):
            return
        try:
            self._fork_server = self._fork_server or self._start_spare_server(self._spare_env)
            self._fork_server.add_imports(self._spare_imports)
        except OSError:  # its first rank starts cold
            self._spare_env = None
        self._spare_imports = []

    def _start_spare_server(self, env: dict[str, str]) -> "ForkServer":
        server = ForkServer(env, [], is_spare=True)
        with server.server_socket:
            server.note_pid(self._spawn(env, [], Path(os.devnull), None, server))
        return server

    async def start(
        self, env: dict[str, str], args: list[str], log: Path, terminal: Terminal | None = None
    ) -> int:
        """Start a rank and return its pid. It is the keeper's child, and leads its own session.

        `args` are added to the run's command. Its output goes to the terminal, or else the log.
        """
        self._is_spare = False
        if self._fork_server and (pid := await self._fork_server.fork(env, args, log)):
            self.was_warm = True
            return pid
        self.was_warm = False
        self.dismiss_fork_server()
        return await asyncio.to_thread(self._start_cold, env, args, log, terminal)

    def _start_cold(
        self, env: dict[str, str], args: list[str], log: Path, terminal: Terminal | None
    ) -> int:
        run, config = self._run, self._config
        command, folder = environment.command(run, config), environment.folder(run, config)
        # A shell script must run anew.
        if config.restart.standby and sys.platform == "linux" and is_python(command, folder):
            self._fork_server = ForkServer(env, args)
        pid = self._spawn(env, args, log, terminal, self._fork_server)
        if self._fork_server:
            self._fork_server.server_socket.close()
        return pid

    def _spawn(
        self,
        env: dict[str, str],
        args: list[str],
        log: Path,
        terminal: Terminal | None,
        server: "ForkServer | None",
    ) -> int:
        run, config = self._run, self._config
        command, folder = environment.command(run, config), environment.folder(run, config)
        with log.open("ab") as output:
            process = subprocess.Popen(
                [*(terminal.prefix if terminal else ()), *command, *args],
                cwd=folder,
                env=env | {variables.FORK_SERVER: server.offer} if server else env,
                pass_fds=[server.server_socket.fileno()] if server else [],
                stdin=terminal.rank_input if terminal else subprocess.DEVNULL,
                stdout=terminal.rank_output if terminal else output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=self._before_exec,
            )
        process.returncode = 0  # the keeper waits for it by its pid, and Popen must not
        return process.pid

    def _before_exec(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
        if self._config.cluster.pack > 1:
            # Packed runs share one memory limit. The kernel is to kill a rank, and not a keeper or
            # the queue, without which other runs would end too.
            with suppress(OSError):
                _OOM_SCORE.write_bytes(b"1000")

    def dismiss_fork_server(self) -> None:
        if self._fork_server:
            self._fork_server.dismiss()
            self._fork_server = None


def is_python(command: Sequence[str], cwd: str) -> bool:
    """Return whether the command is Python or a Python script."""
    if re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        return True
    with suppress(OSError), Path(cwd, shutil.which(command[0]) or command[0]).open("rb") as file:
        return bool(re.match(rb"#!.*python", file.readline(500)))
    return False


class ForkServer:
    """The keeper's end of a fork server, which the first rank forks off if it takes the `offer`.

    Over a socket, the server says "standby PID" once it exists. It answers each order, a line of
    JSON, with "rank PID". Either end may be of an older release, so these words cannot change.
    """

    def __init__(
        self, first_env: Mapping[str, str], first_args: list[str], is_spare: bool = False
    ) -> None:
        self._is_spare = is_spare
        self._journal_read: int | None = None  # how far `new_imports` has got, once it has begun
        self._first_env, self._first_args = first_env, first_args
        self._socket, self.server_socket = socket.socketpair()
        self._socket.setblocking(False)
        self._journal = tempfile.TemporaryFile()  # noqa: SIM115  # ranks list their imports in it
        self._pids: dict[str, int] = {}

    @property
    def offer(self) -> str:
        """What the first rank needs in its environment. It must also inherit `server_socket`."""
        return json.dumps(
            {
                "keeper": os.getpid(),
                "socket": self.server_socket.fileno(),
                "journal": f"/proc/{os.getpid()}/fd/{self._journal.fileno()}",
                "skipped": None,
                "is_spare": self._is_spare,
            }
        )

    def pid(self) -> int | None:
        """Return the server's pid, or None if it has not reported yet."""
        with suppress(OSError):
            self._note_pids(self._socket.recv(4096))
        return self._pids.get("standby")

    def note_pid(self, pid: int) -> None:
        """Note the pid of a spare's server, so that `fork` waits for its first imports."""
        self._pids["standby"] = pid

    def new_imports(self) -> list[str]:
        """Return the journal's new lines. An empty one comes first, once the server exists."""
        if self._journal_read is None:
            self._journal_read = 0 if self._pids or self.pid() else None
            return [] if self._journal_read is None else [""]
        new = os.pread(self._journal.fileno(), _JOURNAL_BYTES, self._journal_read)
        *lines, rest = new.split(b"\n")
        self._journal_read += len(new) - len(rest)
        return [line.decode() for line in lines]

    def add_imports(self, lines: list[str]) -> None:
        """Append another node's lines to the journal, before any rank here writes to it."""
        self._journal.write("".join(f"{line}\n" for line in lines if line).encode())
        self._journal.flush()

    async def fork(self, env: Mapping[str, str], args: list[str], log: Path) -> int | None:
        """Have the server fork a rank, and return its pid. None if there is no server to do it.

        A fork can add words to the first rank's command line, but not take any away.
        """
        if not self.pid() or self._first_args not in ([], args):
            return None
        loop = asyncio.get_running_loop()
        changed = dict(env.items() - self._first_env.items())
        added = args[len(self._first_args) :]
        order = json.dumps({"environment": changed, "log": str(log), "args": added})
        with suppress(OSError, asyncio.TimeoutError):
            await loop.sock_sendall(self._socket, f"{order}\n".encode())
            while "rank" not in self._pids:
                answer = await asyncio.wait_for(loop.sock_recv(self._socket, 4096), _FORK_S)
                if not answer:
                    break
                self._note_pids(answer)
        return self._pids.pop("rank", None)

    def dismiss(self) -> None:
        """Kill the server if it runs, and close the socket and the journal."""
        if pid := self.pid():
            with suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:  # still ours, so the pid is not reused
                    os.killpg(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
        for each in (self._socket, self.server_socket, self._journal):
            each.close()

    def _note_pids(self, received: bytes) -> None:
        for role, pid in re.findall(r"(\w+) (\d+)", received.decode()):
            self._pids[role] = int(pid)
