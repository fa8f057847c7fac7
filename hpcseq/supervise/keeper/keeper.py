"""A keeper: it starts, watches and ends one rank, on its coordinator's orders."""

import asyncio
import os
import signal
import sys
import threading

from hpcseq.backends import device_masks, watch_batch_host
from hpcseq.backends.protocol import Task
from hpcseq.config.schema import Config
from hpcseq.ipc import messages
from hpcseq.runs import files
from hpcseq.runs.records import CheckResult
from hpcseq.supervise import network
from hpcseq.supervise.clock import GATHERING_S, TICK_S, AwakeClock, patience_s
from hpcseq.supervise.keeper import checks, environment, gpu_check, prefix
from hpcseq.supervise.keeper.holder import Holder
from hpcseq.supervise.keeper.node_folders import NodeFolders
from hpcseq.supervise.keeper.rank import RankProcess
from hpcseq.supervise.keeper.starter import Starter
from hpcseq.supervise.keeper.usage.gpus import GpuReader
from hpcseq.supervise.keeper.usage.processes import Descendants
from hpcseq.supervise.keeper.usage.sampler import UsageSampler
from hpcseq.supervise.placement import KEEPER_SIGNALS, STOP_SIGNALS, Placement


class Keeper:
    """Follows the coordinator's orders, and reports to it, for as long as the allocation lasts."""

    def __init__(self, task: Task, config: Config) -> None:
        self._task, self._config = task, config
        self._host = task.allocation.host()
        self._clock = AwakeClock()
        self._heard_at = 0.0
        self._link: messages.Link[messages.KeeperOrder]
        self._rank: RankProcess | None = None
        self._orders: asyncio.Queue[messages.Stop | messages.Save | messages.Kill] = asyncio.Queue()
        self._starter = Starter(task.run, config)
        self._holder = Holder(task, config, report=lambda message: self._link.send(message))
        self._descendants = Descendants()
        self._folders: NodeFolders | None = None
        self._prefix_findings: list[CheckResult] | None = None
        self._standing_by: asyncio.Task[None] | None = None  # on a spare node
        self._reports_imports = False
        self._is_signalled = threading.Event()
        self._early_signals: list[str] = []  # from before the connection
        for signum in KEEPER_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signum, self._signalled, signum)
        # They were blocked during start-up. A thread started sooner would pass that mask to a rank.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, KEEPER_SIGNALS)

    async def serve(self) -> None:
        """Follow orders until dismissed, or until the coordinator is lost."""
        await self._connect()
        for name in self._early_signals:
            self._link.send(messages.Signalled(name))
        tasks = [asyncio.create_task(self._beat())]
        while (order := await self._link.receive()) and not isinstance(order, messages.Dismiss):
            self._heard_at = self._clock.now()
            if isinstance(order, messages.Start):
                self._orders = asyncio.Queue()
                tasks.append(asyncio.create_task(self._keep_rank(order)))
                tasks[-1].add_done_callback(_exit_on_error)
            elif isinstance(order, messages.Stop | messages.Save | messages.Kill):
                self._orders.put_nowait(order)
            elif isinstance(order, messages.MemoryOrder):
                self._holder.obey(order)
            elif isinstance(order, messages.StandBy):
                self._standing_by = asyncio.create_task(self._stand_by(order.like))
                self._standing_by.add_done_callback(_exit_on_error)
            elif isinstance(order, messages.Imported):
                self._starter.preload(order.entry)
        self._link.close()
        gpu_check.abandon_probes()
        self._orders.put_nowait(messages.Save())
        self._orders.put_nowait(messages.Kill(after_saving=True))
        await asyncio.gather(*tasks[1:], *filter(None, [self._standing_by]))
        await self._holder.close(has_lost_coordinator=order is None)
        self._starter.dismiss_fork_server()
        if self._folders:
            self._folders.close()
        if order is None and self._task.task_index:  # keeper 0 lives on for its coordinator
            await self._watch_batch_host()
            sys.exit(f"hpcseq: keeper {self._task.task_index} has lost keeper 0")

    async def _watch_batch_host(self, has_keeper_0_run: bool = True) -> None:
        if self._task.spare_nodes and self._task.node:
            self._is_signalled.clear()
            await asyncio.to_thread(
                watch_batch_host, self._task, self._is_signalled, has_keeper_0_run
            )

    async def _connect(self) -> None:
        """Wait for the rendezvous file, and say hello to the coordinator that it names."""
        task = self._task
        path = task.run.rendezvous_file(task.submission, task.allocation.name)
        problem = f"{path} did not appear; is the root on a shared file system?"
        # Longer than keeper 0 waits: only it can record which node never came.
        while self._clock.now() < 2 * GATHERING_S:
            if await asyncio.to_thread(files.exists, path):
                at = await asyncio.to_thread(files.read, path, messages.Rendezvous)
                try:
                    streams = await asyncio.open_connection(
                        at.address, at.port, limit=messages.MAX_LINE_BYTES
                    )
                except OSError as error:
                    problem = f"cannot reach keeper 0 at {at.address}:{at.port}: {error}"
                    await asyncio.sleep(TICK_S)
                    continue
                self._link, self._port = messages.Link(*streams, messages.KeeperOrder), at.port
                self._link.send(
                    messages.Hello(
                        at.secret,
                        task.task_index,
                        self._host,
                        os.getpid(),
                        task.node,
                        task.local_index,
                    )
                )
                self._heard_at = self._clock.now()
                return
            await asyncio.sleep(min(TICK_S, 0.01 + self._clock.now() / 10))
        await self._watch_batch_host(await asyncio.to_thread(files.exists, path))
        sys.exit(f"hpcseq: on {self._host}: {problem}")

    def _signalled(self, signum: signal.Signals) -> None:
        if signum not in STOP_SIGNALS:
            return
        self._is_signalled.set()
        if self._rank:
            self._rank.is_stopping.set()
        if hasattr(self, "_link"):
            self._link.send(messages.Signalled(signum.name))
        else:
            self._early_signals.append(signum.name)

    async def _beat(self) -> None:
        """Send heartbeats, and disconnect once the coordinator has fallen silent."""
        while self._clock.now() - self._heard_at < patience_s(self._config.restart):
            self._link.send(self._rank.beat() if self._rank else messages.Beat())
            for entry in self._starter.new_imports() if self._reports_imports else ():
                self._link.send(messages.Imported(entry))
            await asyncio.sleep(TICK_S)
        self._link.close()

    async def _stand_by(self, like: messages.Start) -> None:
        """Check this spare node, and have a fork server wait on it."""
        try:
            placement = Placement.of(self._task, like)
            variables, findings = await asyncio.to_thread(self._prepare, placement, like)
        except OSError as error:
            findings = [CheckResult("broken_host", str(error))]
        self._link.send(messages.Checked(findings))
        if not checks.first_failure(findings):
            self._starter.stand_by(variables)

    async def _keep_rank(self, start: messages.Start) -> None:
        """Check the node, start the rank, and report its end."""
        if self._standing_by:
            await self._standing_by
        self._reports_imports = start.reports_imports
        placement = Placement.of(self._task, start)
        try:
            variables, findings = await asyncio.to_thread(self._prepare, placement, start)
            self._link.send(messages.Checked(findings))
            if not (refusal := checks.first_failure(findings)):
                assert self._folders
                place = self._folders.rank_folders
                rank = RankProcess(placement, self._config, start, self._starter, place)
                await rank.start(variables, [f.text for f in findings if f.level == "warning"])
                self._rank = rank
        except OSError as error:
            refusal = checks.failure_to_start(error)
        if refusal:
            refusal.rank, refusal.host = placement.rank, self._host
            self._link.send(messages.Ended(placement.rank, self._host, 1, refusal))
            return
        self._link.send(messages.Started(rank.pid, self._starter.was_warm))
        usage = self._sampler(rank, start, variables)
        watchers = (
            usage.follow(),
            self._obey(rank),
            self._holder.serve(rank, start),
            rank.watch_output(),
            rank.follow_metrics(on_lost=lambda: self._link.send(messages.Pruned())),
            rank.watch_for_srun(),
            rank.packages.follow(),
        )
        tasks = [asyncio.create_task(each) for each in watchers]
        ended = await rank.wait(on_exit=usage.finish)
        for task in tasks:
            task.cancel()
        self._rank = None
        if rank.is_pruned:
            self._link.send(messages.Pruned())
        self._link.send(ended)

    def _sampler(
        self, rank: RankProcess, start: messages.Start, env: dict[str, str]
    ) -> UsageSampler:
        """Return the rank's sampler. A node's first keeper reads the GPUs for all its ranks."""
        gpus = None
        if self._task.gpus and start.node_keepers and not device_masks.means_rocm(env):
            is_shared = self._config.cluster.pack > 1
            gpus = GpuReader(self._task.gpus, start.node_keepers, env, is_shared)

        def report(used: messages.Used) -> None:
            used.step_times = rank.heartbeat.step_times.read()
            self._link.send(used)
            self._holder.add_sample(used)

        server_pid, node_ranks = self._starter.fork_server_pid, start.world_size // start.nodes
        held_bytes = self._holder.held_bytes
        return UsageSampler(self._descendants, server_pid, node_ranks, gpus, report, held_bytes)

    def _prepare(
        self, placement: Placement, start: messages.Start
    ) -> tuple[dict[str, str], list[CheckResult]]:
        """Return the rank's variables and, from a node's first keeper, the checks of that node."""
        config = self._config
        files.refresh(placement.run.staging_dir(start.attempt))  # another host made it
        address = self._link.own_address if placement.node else start.reached_at
        variables = environment.for_rank(placement, config, start, address)
        if not self._folders:
            self._folders = NodeFolders(placement.run, config, variables)
        variables |= self._folders.variables
        findings = checks.before_attempt(placement, config.cluster)
        if placement.local_rank == 0:
            if self._prefix_findings is None:
                folder = environment.folder(placement.run, config)
                self._prefix_findings = prefix.check(config.cluster.prefix, variables, folder)
            findings += network.check(config.cluster, placement.nodes, start.master_address)
            if placement.node:
                findings += network.check_route(config.cluster, start, self._port)
            findings += self._prefix_findings
        return variables, findings

    async def _obey(self, rank: RankProcess) -> None:
        """Carry out the orders for a running rank, up to `Kill`."""
        saves = []  # in the background: near the time limit, `Kill` does not wait for them
        try:
            while not isinstance(order := await self._orders.get(), messages.Kill):
                if isinstance(order, messages.Stop):
                    work = rank.request_stop(order.after_signal)
                else:
                    work = self._let_save(rank, order)
                saves.append(asyncio.create_task(work))
            if order.after_saving:
                await asyncio.gather(*saves)
        finally:
            for save in saves:
                save.cancel()
        await rank.kill(order.dump_stack)

    async def _let_save(self, rank: RankProcess, order: messages.Save) -> None:
        if order.dump_collectives:
            await rank.dump_collectives()
        await rank.let_save()
        self._link.send(messages.Saved())


def _exit_on_error(task: "asyncio.Task[None]") -> None:
    """Exit if the task that watches the rank has failed, so that this keeper counts as lost."""
    if not task.cancelled() and (error := task.exception()):
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)
