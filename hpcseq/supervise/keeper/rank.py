"""One rank's process in one attempt: starting it, watching it, ending it, and reading its end."""

import asyncio
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from hpcseq.config.schema import Config
from hpcseq.diagnosis import exits, flight_recorder, log_parser
from hpcseq.diagnosis.oom import OomDetector
from hpcseq.diagnosis.shell_scripts import ShellScript
from hpcseq.ipc import messages, variables
from hpcseq.ipc.heartbeat import Heartbeat, Phase
from hpcseq.ipc.rank_end import Exit, ParsedLog
from hpcseq.runs import unwritable
from hpcseq.runs.halving import Judge
from hpcseq.runs.records import Failure
from hpcseq.supervise.clock import TICK_S, AwakeClock
from hpcseq.supervise.keeper import environment, inner_srun
from hpcseq.supervise.keeper.activity.watcher import ActivityWatcher, FatalError
from hpcseq.supervise.keeper.channels import Place, RankChannels
from hpcseq.supervise.keeper.metrics.follower import MetricsFollower
from hpcseq.supervise.keeper.packages import PackageList
from hpcseq.supervise.keeper.process_tree import ProcessTree
from hpcseq.supervise.keeper.starter import Starter
from hpcseq.supervise.keeper.terminal import Terminal
from hpcseq.supervise.placement import Placement

_SIGNAL_SKEW_S = 0.5  # between Slurm's signal to a rank and the same signal to its keeper
_NODE_SKEW_S = 2  # between Slurm's signal to one node and the same signal to another
_STACK_DUMP_S = 5
_LAST_LOOK_S = 10  # for the two samples that tell whether the rank still works
_LOOK_FOR_PYTHON_EVERY = 10  # beats: under a wrapper, looking reads every process's record
_POLL_S = 0.1


class RankProcess:
    """The keeper calls `start` and then `wait`, and the other methods while that waits."""

    def __init__(
        self,
        placement: Placement,
        config: Config,
        start: messages.Start,
        starter: Starter,
        place: Place,
    ) -> None:
        self._placement, self._config, self._starter = placement, config, starter
        self._attempt = start.attempt
        self._log = placement.run.log_file(start.attempt, placement.rank)
        self._oom = OomDetector()
        staging_dir = placement.run.staging_dir(start.attempt)
        self._channels = RankChannels(placement.rank, staging_dir, place)
        self._heartbeat = self._channels.heartbeat
        self.memory_socket = self._channels.memory_socket
        self._tree = ProcessTree(self._channels.folder.dir, starter.fork_server_pid)
        self._activity = ActivityWatcher(
            self._tree.running_pids, self._channels.folder.dir, self._log, start.master_port
        )
        self.packages = PackageList(placement, start.attempt, self._channels.folder.packages)
        self._start_failure: Failure | None = None
        self._terminal: Terminal | None = None  # under `run --debug`
        self._follower: MetricsFollower | None = None  # with `metrics.*`

        self._python: psutil.Process | None = None  # the interpreter, perhaps under a wrapper
        self._beats_sent = 0
        self._output_bytes = 0
        self.is_stopping = asyncio.Event()  # the rank was asked to stop, or the job was signalled
        self._has_exited = False
        self._kill_ordered = False
        self._killed = False  # the order came before the rank had exited
        self._was_stopped = False  # by SIGSTOP, when the order came
        self._was_aborted = False  # for a dump of its stacks
        self._still_s: float | None = None  # when the attempt began to end, for no known cause
        self._fatal_error: FatalError | None = None  # that it had raised when it was killed

    async def start(self, env: dict[str, str], warnings: list[str]) -> None:
        """Start the rank, with the warnings as its log's first lines. Raise OSError on failure."""
        env = env | {variables.SHARED_MEMORY: str(self._channels.folder.dir)}
        stop_signal = self._config.restart.stop_signum
        if stop_signal != signal.SIGTERM:
            env[variables.STOP_SIGNAL] = str(stop_signal.value)
        first_lines = "".join(f"hpcseq: warning: {text}\n" for text in warnings)
        try:
            await asyncio.to_thread(unwritable.retry, lambda: self._log.write_text(first_lines))
            args = await asyncio.to_thread(self._prepare, len(first_lines.encode()))
            self.pid = await self._starter.start(env, args, self._log, self._terminal)
        except OSError:
            self._tree.close()
            raise
        self._tree.adopt(self.pid)
        if self._terminal:
            self._terminal.relay(self._log)

    def _prepare(self, log_offset: int) -> list[str]:
        """Set up what reads the rank's output, and return the words to add to its command."""
        run, rank, config = self._placement.run, self._placement.rank, self._config
        if rank == 0 and config.metrics.is_set:
            judge = Judge.of(run, config, self._attempt)
            self._follower = MetricsFollower(
                run, self._attempt, config.metrics, self._heartbeat, log_offset, judge
            )
        if rank == run.debug_rank:
            self._terminal = Terminal.connect(self._placement)
        return environment.restart_args(run, config, self._attempt)

    # Watching it

    def beat(self) -> messages.Beat:
        """Sample the rank's signs of life for the coordinator. Call it once a tick."""
        self._channels.take_up_new_files()
        self._oom.sample()
        if not self._running_python() and self._beats_sent % _LOOK_FOR_PYTHON_EVERY == 0:
            self._python = self._tree.interpreter()
        self._beats_sent += 1
        return messages.Beat(
            phase=self._phase,
            beats=self._beats,
            output_bytes=self._output_bytes,
            stopped=self._is_stopped(),
            save_s=self._heartbeat.save_s,
            waiting_s=self._heartbeat.waiting_s,
            still_s=int(self._activity.still_s),
            has_raised=self._activity.fatal_error is not None,
        )

    @property
    def heartbeat(self) -> Heartbeat:
        return self._heartbeat

    @property
    def _phase(self) -> Phase:
        """The phase that the rank's steps show, whether it reports them or they are read."""
        read = self._follower.phase if self._follower else Phase.SILENT
        return read or Phase(self._heartbeat.phase)

    @property
    def _beats(self) -> int:
        return int(self._heartbeat.beats) + (self._follower.beats if self._follower else 0)

    @property
    def is_pruned(self) -> bool:
        """Whether the rank has stopped by itself, for early stopping."""
        return bool(self._heartbeat.is_pruned)

    async def follow_metrics(self, on_lost: Callable[[], None]) -> None:
        """Keep reading the rank's steps and metrics, if `metrics.*` says where they are.

        `on_lost` is called when they show that early stopping is to end the run.
        """
        while self._follower:
            had_lost = self._follower.has_lost
            is_behind = await asyncio.to_thread(self._follower.poll)
            if self._follower.has_lost and not had_lost:
                on_lost()
            await asyncio.sleep(0 if is_behind else TICK_S)

    async def watch_for_srun(self) -> None:
        """Kill the rank if it waits for an `srun` that can never start."""
        if "SLURM_STEP_ID" in os.environ:
            await inner_srun.until_stuck(self._tree.running_pids)
            rank, host = self._placement.rank, self._placement.allocation.host()
            self._start_failure = Failure("exit", inner_srun.MESSAGE, rank, host, code="inner_srun")
            self._tree.kill_group()

    async def watch_output(self) -> None:
        """Measure the log while it counts as a sign of life. `beat` cannot, since NFS may stall."""
        if self._config.restart.hang_after is None:
            interval_s, ignored_in = 20 * TICK_S, Phase.SILENT
        else:  # the user's limit counts steps where there are any, and output only otherwise
            interval_s, ignored_in = TICK_S, Phase.STEPPING
        while True:
            beats = self._beats
            await asyncio.sleep(interval_s)
            if self._beats == beats and self._phase != ignored_in:
                with suppress(OSError):
                    self._output_bytes = (await asyncio.to_thread(self._log.stat)).st_size

    def _running_python(self) -> psutil.Process | None:
        return self._python if self._python and self._python.is_running() else None

    def _is_stopped(self) -> bool:
        """Return whether SIGSTOP has stopped the rank or its interpreter."""
        with suppress(psutil.Error):
            watched = [self._python] if self._python else []
            if self.pid not in (process.pid for process in watched):
                watched.insert(0, psutil.Process(self.pid))
            return any(process.status() == psutil.STATUS_STOPPED for process in watched)
        return False

    # Ending it

    async def request_stop(self, after_signal: bool) -> None:
        """Ask the program to save and exit. `after_signal` says that some keeper was signalled.

        The program is signalled once at most, since many take a second signal as an order to die.
        """
        self.is_stopping.set()
        self._heartbeat.stop = True
        if Phase(self._heartbeat.phase).in_loop or self.is_pruned:  # it needs no signal
            return
        signum, clock = self._config.restart.stop_signum, AwakeClock()
        allocation = self._placement.allocation
        if after_signal and signum == signal.SIGTERM and allocation.signals_every_process:
            # The scheduler's own SIGTERM may still be on its way to this node.
            while not self._tree.has_received(signum) and clock.now() < _NODE_SKEW_S:
                await asyncio.sleep(_POLL_S)
        if not self._tree.has_received(signum):
            self._tree.ask_to_stop(signum)

    async def dump_collectives(self) -> None:
        """Note whether the rank still works, and have it dump its flight recorders.

        A rank that SIGSTOP has stopped cannot answer.
        """
        if not self._is_stopped():
            with suppress(asyncio.TimeoutError):  # first, since the dump is work too
                self._still_s = await asyncio.wait_for(self._activity.catch_up(), _LAST_LOOK_S)
            await self._channels.dump_flight_recorders()

    async def let_save(self) -> None:
        """Let the rank save what it can without its peers, until `checkpoint.deadline`."""
        await self._channels.emergency_save(self._config.checkpoint.deadline_s, self._is_stopped)

    async def kill(self, dump_stack: bool) -> None:
        """Kill the rank. With `dump_stack`, first have its Python print its stacks to the log.

        If it has raised an exception that would have ended it, that is logged in their place.
        """
        self._kill_ordered = True
        self._killed = not self._has_exited
        if dump_stack and self._killed and self._activity.fatal_error:
            self._fatal_error = self._activity.fatal_error
        # With no search if possible: once another rank has died, this one leaves its collective.
        elif dump_stack and (python := self._running_python() or self._tree.interpreter()):
            self._was_stopped = self._is_stopped()
            with suppress(psutil.Error, OSError):
                if sys.platform == "linux":
                    python.rlimit(psutil.RLIMIT_CORE, (0, 0))
                python.send_signal(signal.SIGABRT)  # faulthandler prints every thread's stack
                self._was_aborted = True
                python.send_signal(signal.SIGCONT)
                await asyncio.sleep(_STACK_DUMP_S)  # cancelled as soon as the rank has ended
        self._tree.kill_group()

    # Reading its end

    async def wait(
        self, on_exit: Callable[[resource.struct_rusage], None] = lambda usage: None
    ) -> messages.Ended:
        """Wait for the rank's end, leave nothing of it running, and return how it ended.

        `on_exit` is called once its first process is reaped, and before any other is.
        """
        watching = asyncio.create_task(self._activity.watch(lambda: self._beats))
        _, status, usage = await asyncio.to_thread(os.wait4, self.pid, 0)
        watching.cancel()
        on_exit(usage)
        code, self._has_exited = os.waitstatus_to_exitcode(status), True
        if self._heartbeat.emergency_save:  # it died before it had finished one
            await self._channels.publish_rank_state()
        if self._was_aborted:  # whatever a wrapper script made of that
            code = -signal.SIGABRT
        self._oom.sample()
        oom_killed = self._oom.has_killed()
        await self._let_survivors_save(code)

        pythons = exits.read_records(self._channels.folder.dir, self.pid, self._tree.running_pids())
        ended_at = time.monotonic()
        await self.packages.store()
        await self._tree.end()
        log = await asyncio.to_thread(self._read_rest_of_output)
        exit = await self._interpret(code, pythons, log, ended_at)

        phase = Phase(self._heartbeat.phase)
        has_steps = phase >= Phase.FIRST_STEP
        read_step = self._follower.step if self._follower else None
        return messages.Ended(
            self._placement.rank,
            self._placement.allocation.host(),
            exit.code,
            start_failure=self._start_failure,
            # It may have been finishing at the order, or failing.
            killed=self._killed and exit.code != 0 and not self._fatal_error,
            stopped=self._was_stopped,
            followed=has_steps and exit.code == 128 + signal.SIGTERM and not self._heartbeat.stop,
            exit=exit if pythons or self._fatal_error else None,
            oom_killed=oom_killed,
            phase=phase,
            step=self._heartbeat.step if has_steps else read_step,
            note=self._heartbeat.note.decode(errors="replace"),
            peak_mb=usage.ru_maxrss >> (10 if sys.platform == "linux" else 20),
            log=log,
            still_s=self._still_s,
        )

    async def _let_survivors_save(self, code: int) -> None:
        """Wait for a program that still saves after its wrapper has died of the stop signal."""
        if code in (-signal.SIGTERM, 128 + signal.SIGTERM):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.is_stopping.wait(), _SIGNAL_SKEW_S)
        while self.is_stopping.is_set() and not self._kill_ordered and self._tree.reap():
            await asyncio.sleep(_POLL_S)

    def _read_rest_of_output(self) -> ParsedLog:
        if self._terminal:
            self._terminal.finish()
        if self._follower:
            self._follower.finish(was_stopped=self.is_stopping.is_set() or self._kill_ordered)
        if self._fatal_error:
            with suppress(OSError), self._log.open("ab") as file:
                file.write(self._fatal_error.report.encode())
        run = self._placement.run
        log = log_parser.read(self._log, run.identity.cwd)
        log.collectives = flight_recorder.progress(run, self._attempt, self._placement.rank)
        return log

    async def _interpret(
        self, code: int, pythons: list[exits.PythonRecord], log: ParsedLog, ended_at: float
    ) -> Exit:
        if self._fatal_error:
            return Exit(1, error=self._fatal_error.text, raised=True)
        if self._killed and code:
            return exits.after_kill(code, pythons)
        script = ShellScript()
        if any(python.parents for python in pythons):
            script = await asyncio.to_thread(self._read_script)
        return exits.interpret(code, pythons, log, ended_at, script)

    def _read_script(self) -> ShellScript:
        identity = self._placement.run.identity
        return ShellScript.of_command(identity.command, identity.cwd)
