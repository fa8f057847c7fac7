"""Starting one keeper's ranks: from its standby where there is one, and otherwise afresh."""

import asyncio
import subprocess
from pathlib import Path

from hpcseq.config.schema import Config
from hpcseq.supervise.keeper import environment, fork_server
from hpcseq.supervise.keeper.fork_server import Standby
from hpcseq.supervise.placement import Post


class Starter:
    def __init__(self, post: Post, config: Config) -> None:
        self._post, self._config = post, config
        self._standby: Standby | None = None
        self.was_warm = False  # whether the standby forked the last rank

    def standby_pid(self) -> int | None:
        return self._standby.pid() if self._standby else None

    async def start(self, variables: dict[str, str], log: Path) -> int:
        """The pid of a child of this process that leads a session of its own."""
        if self._standby and (pid := await self._standby.fork(variables, log)):
            self.was_warm = True
            return pid
        self.was_warm = False
        self.dismiss_standby()
        return await asyncio.to_thread(self._start_afresh, variables, log)

    def _start_afresh(self, variables: dict[str, str], log: Path) -> int:
        run, config = self._post.run, self._config
        command, folder = environment.command(run, config), environment.folder(run, config)
        if config.restart.standby and fork_server.suits(command, folder):
            self._standby = Standby(variables)
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=variables | self._standby.offer if self._standby else variables,
                pass_fds=[self._standby.theirs.fileno()] if self._standby else [],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if self._standby:
            self._standby.theirs.close()
        process.returncode = 0  # the keeper waits for it by its pid, and Popen must not
        return process.pid

    def dismiss_standby(self) -> None:
        if self._standby:
            self._standby.dismiss()
            self._standby = None
