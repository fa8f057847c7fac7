"""One attempt, from starting its ranks to knowing how it ended."""

import asyncio
from contextlib import suppress

from hpcseq.backends.protocol import Interruption, Task
from hpcseq.config.schema import Config
from hpcseq.diagnosis.blame import blame
from hpcseq.diagnosis.faults import own_fault
from hpcseq.diagnosis.hangs import HangDetector
from hpcseq.ipc import messages
from hpcseq.ipc.heartbeat import Phase
from hpcseq.runs import files
from hpcseq.runs.records import Attempt, Failure, Rank
from hpcseq.supervise.coordinator import losses
from hpcseq.supervise.coordinator.finalize import interrupted
from hpcseq.supervise.coordinator.stopping import Stopping
from hpcseq.supervise.coordinator.worker_group import WorkerGroup

_CULPRIT_S = 5  # a victim may exit before the rank that brought it down
_DYING_S = 60
_STALL_S = 5  # a file server that takes longer to answer has stalled
_DOWN_PATIENCE_S = 3  # with keepers, once Slurm has given a node up


class Watch:
    def __init__(
        self,
        task: Task,
        config: Config,
        group: WorkerGroup,
        stopping: Stopping,
        attempt: Attempt,
    ) -> None:
        self._task, self._group, self._stopping, self._attempt = (
            task,
            group,
            stopping,
            attempt,
        )
        self._run = task.run
        self._hang_after_s, self._saving_s = (
            config.restart.hang_after_s,
            config.checkpoint.deadline_s,
        )
        self._hang: str | None = None

    async def to_the_end(self) -> Failure | None:
        """Run the attempt. None means that the run is complete."""
        group, stopping = self._group, self._stopping
        await stopping.check_for_cancel()
        if stopping.is_requested() or group.lost or len(group.keepers) < group.size:
            cause = await stopping.cause()
            return await (self._interrupted(cause) if cause else losses.explain(self._task, group))

        earlier = await asyncio.to_thread(self._run.attempts)
        stopping.earlier_save_s = next((a.save_s for a in reversed(earlier) if a.save_s), 0)
        await self._start()
        await self._await_end(sum(a.failure.cause == "hang" for a in earlier if a.failure))
        lost_first = bool(group.lost) and not self._has_culprit()
        if stopping.is_requested() and not lost_first:
            await self._stop_gently()
        elif not self._hang:
            await group.until(lambda: self._has_culprit() or group.lost or self._done(), _CULPRIT_S)
            lost_first = bool(group.lost) and not self._has_culprit()
        await self._kill()
        self._attempt.findings = dict(group.findings)
        self._attempt.save_s = max(self._attempt.save_s, group.save_s)

        cause, endings = await stopping.cause(), list(group.ended.values())
        # Asked to stop, the worker API exits with an error; another program may exit with 0.
        if len(endings) == group.size and all(
            ended.code == 0 and (not cause or ended.phase == Phase.FINISHING) for ended in endings
        ):
            await asyncio.to_thread(self._record_warnings)
            return None
        if cause and (cause == "cancelled" or not lost_first):
            failure = await self._interrupted(cause)
        elif group.lost and not self._has_culprit():
            failure = await losses.explain(self._task, group)
        else:
            return blame(endings, self._hang, on_gpus=self._attempt.gpus > 0)
        failure.step = max((ended.step for ended in endings if ended.step), default=None)
        return failure

    async def _start(self) -> None:
        group, attempt = self._group, self._attempt
        group.start(attempt.number)
        await group.until(lambda: len(group.started | group.ended) == group.size or self._is_over())
        for rank, keeper in sorted(group.keepers.items()):
            started = group.started.get(rank)
            pid, warm = (started.pid, started.warm) if started else (None, False)
            attempt.ranks.append(Rank(rank, keeper.host, pid, keeper.keeper_pid, warm))
        attempt.findings = dict(group.findings)
        await self._save()
        # `hpcseq cancel` leaves its mark and then looks for these pids: one of us sees the other.
        await self._stopping.check_for_cancel()

    async def _await_end(self, earlier_hangs: int) -> None:
        """Wait until the ranks finish, fail, hang or are to stop."""
        group = self._group
        began = group.clock.now()
        hangs = HangDetector(self._hang_after_s, began, earlier_hangs)
        while True:
            await group.until(lambda: self._is_over() or self._is_hung(hangs))
            if not (self._hang and await self._has_file_server_stalled()):
                break
            self._hang = None
            hangs.excuse(group.clock.now())
        now = group.clock.now()
        half_s, still_s = (now - began) / 2, hangs.still_s(now)
        self._attempt.stalled = any(
            beat.phase == Phase.JOINING or min(beat.waiting_s, still_s) > half_s
            for beat in group.beats.values()
        )

    async def _has_file_server_stalled(self) -> bool:
        """Wait for its answer. Ranks that wait for it too are not hung."""
        asked_at = self._group.clock.now()
        await asyncio.to_thread(files.refresh, self._run.config_file)
        return self._group.clock.now() - asked_at > _STALL_S

    async def _stop_gently(self) -> None:
        group, attempt = self._group, self._attempt
        group.send(messages.Stop(after_signal=bool(group.signals)))
        asked_at = group.clock.now()
        if cause := await self._stopping.cause():
            attempt.failure, attempt.save_s = await self._interrupted(cause), group.save_s
            await self._save()  # in case Slurm's SIGKILL comes first
        await group.until(lambda: self._done() or self._is_stranded(), self._stopping.grace_s)
        if cause == "time_limit":
            attempt.save_s = group.clock.now() - asked_at

    async def _interrupted(self, cause: Interruption) -> Failure:
        """Name the cause. Keepers that Slurm has given up are then no longer waited for."""
        failure = await asyncio.to_thread(interrupted, cause, self._task.allocation)
        if failure.cause == "node_lost":
            self._group.patience_s = _DOWN_PATIENCE_S
            there = [rank for rank, at in self._group.keepers.items() if at.host == failure.host]
            failure.rank = min(there, default=None)
        return failure

    async def _kill(self) -> None:
        group, limit = self._group, self._stopping.limit
        is_explained = self._has_culprit() or group.lost or self._stopping.is_requested()
        group.send(messages.Save(dump_collectives=not is_explained))
        saving_s = limit.shortened(self._saving_s + _DYING_S)
        await group.until(lambda: group.saved.issuperset(group.remaining), saving_s)
        group.send(messages.Kill(dump_stack=not is_explained))
        await group.until(self._done, limit.shortened(_DYING_S))
        for rank in group.remaining:  # stuck in the kernel, and holding its GPU
            group.lose(rank)

    async def _save(self) -> None:
        with suppress(OSError):  # a full disk is no reason to abandon running ranks
            await asyncio.to_thread(self._run.save_attempt, self._attempt)

    def _record_warnings(self) -> None:
        """Record each kind once, in the words of the lowest rank that has it."""
        details = {
            kind: f"on rank {rank}, {detail}"
            for rank, ended in sorted(self._group.ended.items(), reverse=True)
            if ended.exit
            for kind, detail in ended.exit.warnings.items()
        }
        for kind, detail in details.items():
            self._run.warnings.add(self._attempt.number, kind, detail)

    def _is_over(self) -> bool:
        group = self._group
        failed = any(ended.code for ended in group.ended.values())
        return failed or bool(group.lost) or self._done() or self._stopping.is_requested()

    def _is_stranded(self) -> bool:
        """Whether the ranks that remain are in a step, which cannot end without a lost one."""
        group = self._group
        return bool(group.lost) and all(beat.phase.in_loop for beat in group.beats.values())

    def _is_hung(self, hangs: HangDetector) -> bool:
        self._hang = hangs.verdict(self._group.beats, self._group.clock.now())
        return self._hang is not None

    def _has_culprit(self) -> bool:
        return any(map(own_fault, self._group.ended.values()))

    def _done(self) -> bool:
        return not self._group.remaining
