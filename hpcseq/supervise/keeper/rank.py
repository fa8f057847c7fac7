"""One rank's process: its start, its signs of life and its end."""

import asyncio
import os
import signal
import sys
import time
from contextlib import suppress

import psutil

from hpcseq.config.schema import Config
from hpcseq.diagnosis import exits, flight_recorder, log_parser
from hpcseq.diagnosis.oom import OomDetector
from hpcseq.ipc import messages, rank_state, variables
from hpcseq.ipc.heartbeat import EmergencySaveState, Heartbeat, Phase, SharedMemoryFolder
from hpcseq.ipc.rank_end import ParsedLog
from hpcseq.runs import unwritable
from hpcseq.supervise.clock import TICK_S, AwakeClock
from hpcseq.supervise.keeper.process_tree import ProcessTree
from hpcseq.supervise.keeper.starter import Starter
from hpcseq.supervise.placement import Placement

_SIGNAL_SKEW_S = 0.5  # between Slurm's signal to a rank and the same signal to its keeper
_NODE_SKEW_S = 2  # between Slurm's signal to one node and the same signal to another
_DUMP_S = 5
_LOOK_FOR_PYTHON_EVERY = 10  # beats: under a wrapper that means reading every process's record
_POLL_S, _SAVING_POLL_S = 0.1, 0.002
_ANSWER_S = 2  # native code may hold the interpreter's lock for ever


class RankProcess:
    def __init__(
        self, placement: Placement, config: Config, start: messages.Start, starter: Starter
    ) -> None:
        self.is_stopping = asyncio.Event()
        self._placement, self._config, self._start, self._starter = (
            placement,
            config,
            start,
            starter,
        )
        self._log = placement.run.log_file(start.attempt, placement.rank)
        self._oom = OomDetector()
        self._has_own_limit = config.restart.hang_after is not None
        self._output_bytes = self._beats = 0
        self._python: psutil.Process | None = None
        self._has_exited = self._killed = self._must_end = False
        self._was_stopped = self._was_aborted = False

        self._scratch = SharedMemoryFolder.create()
        self._heartbeat = Heartbeat.open(self._scratch.heartbeat)
        self._tree = ProcessTree(self._scratch.dir, starter.fork_server_pid)

    async def start(self, env: dict[str, str], warnings: list[str]) -> None:
        env = env | {variables.SHARED_MEMORY: str(self._scratch.dir)}
        if (signum := self._config.restart.stop_signum) != signal.SIGTERM:
            env[variables.STOP_SIGNAL] = str(signum.value)  # for `startup/hpcseq_shield.py`
        first_lines = "".join(f"hpcseq: warning: {text}\n" for text in warnings)
        try:
            await asyncio.to_thread(unwritable.retry, lambda: self._log.write_text(first_lines))
            self.pid = await self._starter.start(env, self._log)
        except OSError:
            self._tree.dismiss_guard()
            raise
        self._tree.adopt(self.pid)

    def beat(self) -> messages.Beat:
        self._oom.sample()
        knows_python = self._python and self._python.is_running()
        if not knows_python and self._beats % _LOOK_FOR_PYTHON_EVERY == 0:
            self._python = self._tree.interpreter()
        self._beats += 1
        return messages.Beat(
            Phase(self._heartbeat.phase),
            self._heartbeat.beats,
            self._output_bytes,
            self._is_stopped(),
            self._heartbeat.save_s,
            self._heartbeat.waiting_s,
        )

    async def watch_output(self) -> None:
        """Measure the log where it is a sign of life. Apart from the beat, since NFS may stall."""
        while True:
            beats = self._heartbeat.beats
            await asyncio.sleep(TICK_S if self._has_own_limit else 20 * TICK_S)
            # A user's own limit counts steps where there are any, and output only otherwise.
            ignored_in = Phase.STEPPING if self._has_own_limit else Phase.SILENT
            if self._heartbeat.beats == beats and self._heartbeat.phase != ignored_in:
                with suppress(OSError):
                    self._output_bytes = (await asyncio.to_thread(self._log.stat)).st_size

    async def request_stop(self, after_signal: bool) -> None:
        """Ask the program to save and exit. Many take a second signal as an order to die."""
        self.is_stopping.set()
        self._heartbeat.stop = True
        if Phase(self._heartbeat.phase).in_loop:
            return
        signum, clock = self._config.restart.stop_signum, AwakeClock()
        if after_signal and signum == signal.SIGTERM and not self._config.cluster.is_local:
            while not self._tree.has_received(signum) and clock.now() < _NODE_SKEW_S:
                await asyncio.sleep(_POLL_S)
        if not self._tree.has_received(signum):
            self._tree.ask_to_stop(signum)

    async def dump_collectives(self) -> None:
        if not self._is_stopped():
            await flight_recorder.request_dumps(self._scratch)

    async def let_save(self) -> None:
        """Raise the alarm, and wait until the rank has saved what it can, or for the deadline."""
        heartbeat, clock = self._heartbeat, AwakeClock()
        if heartbeat.emergency_save == EmergencySaveState.ARMED:
            with (
                suppress(OSError),
                self._scratch.emergency_save_fifo.open("r+b", buffering=0) as bell,
            ):
                bell.write(b"!")
        while (
            heartbeat.emergency_save == EmergencySaveState.ARMED
            and clock.now() < _ANSWER_S
            and not self._is_stopped()
        ):
            await asyncio.sleep(_SAVING_POLL_S)
        if heartbeat.emergency_save == EmergencySaveState.ARMED:
            await self._publish_rank_state()
        while (
            heartbeat.emergency_save == EmergencySaveState.RUNNING
            and clock.now() < self._config.checkpoint.deadline_s
        ):
            await asyncio.sleep(min(TICK_S, _SAVING_POLL_S + clock.now() / 50))

    async def _publish_rank_state(self) -> None:
        staging = self._placement.run.staging_dir(self._start.attempt)
        await asyncio.to_thread(
            rank_state.publish, self._scratch.rank_state, staging, self._placement.rank
        )

    async def kill(self, dump_stack: bool) -> None:
        self._must_end = True
        self._killed = not self._has_exited
        if dump_stack and (python := self._tree.interpreter()):
            self._was_stopped = self._is_stopped()
            with suppress(psutil.Error, OSError):
                if sys.platform == "linux":
                    python.rlimit(psutil.RLIMIT_CORE, (0, 0))
                python.send_signal(signal.SIGABRT)  # faulthandler prints every thread's stack
                self._was_aborted = True
                python.send_signal(signal.SIGCONT)
                await asyncio.sleep(_DUMP_S)  # cut short by the rank's end
        self._tree.kill_group()

    async def wait(self) -> messages.Ended:
        """Wait for the rank's end, leave nothing of it running, and say how it ended."""
        _, status, usage = await asyncio.to_thread(os.wait4, self.pid, 0)
        code, self._has_exited = os.waitstatus_to_exitcode(status), True
        if self._heartbeat.emergency_save:
            await self._publish_rank_state()
        if self._was_aborted:  # whatever a wrapper script made of that
            code = -signal.SIGABRT
        oom_killed = self._oom.has_killed()
        if code in (-signal.SIGTERM, 128 + signal.SIGTERM):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.is_stopping.wait(), _SIGNAL_SKEW_S)
        # A wrapper script dies of the stop signal at once, while its program is still saving.
        while self.is_stopping.is_set() and not self._must_end and self._tree.has_survivors():
            await asyncio.sleep(_POLL_S)
        pythons = exits.read(self._scratch.dir, self.pid, self._tree.running_pids())
        ended_at = time.monotonic()
        await self._tree.end()
        log = await asyncio.to_thread(self._parsed_log)
        if self._killed and code:
            exit = exits.after_kill(code, pythons)
        else:
            is_wrapped = any(python.parents for python in pythons)
            script = await asyncio.to_thread(self._script) if is_wrapped else ""
            exit = exits.interpret(code, pythons, log, ended_at, script)
        code = exit.code
        phase = Phase(self._heartbeat.phase)
        has_steps = phase >= Phase.FIRST_STEP
        return messages.Ended(
            self._placement.rank,
            self._placement.allocation.host(),
            code,
            # It may have been dying of its own when the order came.
            killed=self._killed and code != 0,
            stopped=self._was_stopped,
            followed=has_steps and code == 128 + signal.SIGTERM and not self._heartbeat.stop,
            exit=exit if pythons else None,
            oom_killed=oom_killed,
            phase=phase,
            step=self._heartbeat.step if has_steps else None,
            note=self._heartbeat.note.decode(errors="replace"),
            peak_mb=usage.ru_maxrss >> (10 if sys.platform == "linux" else 20),
            log=log,
        )

    def _script(self) -> str:
        identity = self._placement.run.identity
        return exits.script_of(identity.command, identity.cwd)

    def _parsed_log(self) -> ParsedLog:
        run = self._placement.run
        log = log_parser.read(self._log, run.identity.cwd)
        log.collectives = flight_recorder.progress(run, self._start.attempt, self._placement.rank)
        return log

    def _is_stopped(self) -> bool:
        with suppress(psutil.Error):
            watched = filter(None, (psutil.Process(self.pid), self._python))
            return any(process.status() == psutil.STATUS_STOPPED for process in watched)
        return False
