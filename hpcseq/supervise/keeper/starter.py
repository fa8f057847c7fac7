"""Starting one keeper's ranks: from its standby where there is one, and otherwise afresh."""

import asyncio
import subprocess
from pathlib import Path

from hpcseq.config.schema import Config
from hpcseq.supervise.keeper import environment, fork_server
from hpcseq.supervise.keeper.fork_server import ForkServer
from hpcseq.supervise.placement import Placement


class Starter:
    def __init__(self, placement: Placement, config: Config) -> None:
        self._placement, self._config = placement, config
        self._fork_server: ForkServer | None = None
        self.was_warm = False  # whether the standby forked the last rank

    def fork_server_pid(self) -> int | None:
        return self._fork_server.pid() if self._fork_server else None

    async def start(self, variables: dict[str, str], log: Path) -> int:
        """The pid of a child of this process that leads a session of its own."""
        if self._fork_server and (pid := await self._fork_server.fork(variables, log)):
            self.was_warm = True
            return pid
        self.was_warm = False
        self.dismiss_fork_server()
        return await asyncio.to_thread(self._start_afresh, variables, log)

    def _start_afresh(self, variables: dict[str, str], log: Path) -> int:
        run, config = self._placement.run, self._config
        command, folder = environment.command(run, config), environment.folder(run, config)
        if config.restart.standby and fork_server.suits(command, folder):
            self._fork_server = ForkServer(variables)
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=variables | self._fork_server.offer if self._fork_server else variables,
                pass_fds=[self._fork_server.theirs.fileno()] if self._fork_server else [],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if self._fork_server:
            self._fork_server.theirs.close()
        process.returncode = 0  # the keeper waits for it by its pid, and Popen must not
        return process.pid

    def dismiss_fork_server(self) -> None:
        if self._fork_server:
            self._fork_server.dismiss()
            self._fork_server = None
