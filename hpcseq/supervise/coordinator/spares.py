"""The keepers of the spare nodes, which wait without a rank until their node replaces another."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from hpcseq.backends.protocol import Task
from hpcseq.ipc import messages
from hpcseq.runs.events import EventLog
from hpcseq.supervise.clock import AwakeClock

RECENTLY_S = 5  # a spare that has been silent for longer may be down, and is not chosen


@dataclass
class Member:
    """One keeper's connection."""

    hello: messages.Hello
    link: messages.Link[messages.Report]
    heard_at: float


@dataclass
class SpareNode:
    members: dict[int, Member] = field(default_factory=dict)  # by local index
    is_lost: bool = False

    @property
    def host(self) -> str:
        return next(iter(self.members.values())).hello.host


class Spares:
    """Has the spare nodes checked and their imports made, and gives up those that fail.

    A node is only of use whole, so it is lost with any of its keepers.
    """

    def __init__(self, task: Task, clock: AwakeClock, log: EventLog) -> None:
        self._early_losses: list[str] = []
        self.on_lost: Callable[[str], None] = self._early_losses.append
        self._clock, self._log = clock, log
        self._node_ranks = task.task_count // task.nodes
        # By their index in the job, in the order in which they are to be used.
        self._nodes = {n: SpareNode() for n in range(task.nodes - task.spare_nodes, task.nodes)}
        # Both by local index: what a keeper has been told, or is told once it connects.
        self._orders: dict[int, list[messages.KeeperOrder]] = defaultdict(list)
        self._imports: dict[int, set[str]] = defaultdict(set)

    @property
    def are_all_here(self) -> bool:
        """Whether no keeper of a spare is still to come."""
        return all(node.is_lost or self._is_whole(node) for node in self._nodes.values())

    def ready_hosts(self) -> list[str]:
        """Return the spares that could take ranks now, the best first."""
        since = self._clock.now() - RECENTLY_S
        return [
            node.host
            for node in self._nodes.values()
            if self._is_whole(node) and not node.is_lost
            if all(member.heard_at >= since for member in node.members.values())
        ]

    def expects(self, keeper_id: int) -> bool:
        """Return whether this keeper belongs to a spare that has not been lost."""
        node = self._nodes.get(keeper_id // self._node_ranks)
        return node is not None and not node.is_lost

    def admit(self, hello: messages.Hello, link: messages.Link[messages.Report]) -> None:
        """Add a keeper. A node that is new here is the last to be used."""
        index, local_index = divmod(hello.keeper_id, self._node_ranks)
        node = self._nodes.setdefault(index, SpareNode())
        node.members[local_index] = Member(hello, link, self._clock.now())
        for order in self._orders[local_index]:
            link.send(order)

    def take(self, host: str) -> SpareNode:
        """Remove and return one of the `ready_hosts`. It may have been lost since."""
        index = next(i for i, node in self._nodes.items() if node.members and node.host == host)
        return self._nodes.pop(index)

    def stand_by(self, like: messages.Start) -> None:
        """Have the keepers with this rank's local index prepare to run one like it, once."""
        if not self._orders[like.local_rank]:
            self._tell(like.local_rank, messages.StandBy(like))

    def pass_on(self, local_index: int, imported: messages.Imported) -> None:
        """Tell the keepers with this local index of a rank's import, unless they know of it."""
        if imported.entry not in self._imports[local_index]:
            self._imports[local_index].add(imported.entry)
            self._tell(local_index, imported)

    def send(self, order: messages.KeeperOrder) -> None:
        """Send the same order to every keeper."""
        for node in self._nodes.values():
            for member in node.members.values():
                member.link.send(order)

    def note(self, keeper_id: int, report: messages.Report) -> None:
        """Take a keeper's report. A signal is ignored: the job's own reach the ranks' nodes too."""
        index, local_index = divmod(keeper_id, self._node_ranks)
        self._nodes[index].members[local_index].heard_at = self._clock.now()
        if isinstance(report, messages.Checked) and report.findings:
            self._log.add("spare_checked", host=self._nodes[index].host, findings=report.findings)
            if failed := [each for each in report.findings if each.level not in ("ok", "warning")]:
                self.drop(keeper_id, f"failed its checks ({failed[0].text})")

    def drop_silent(self, patience_s: float) -> None:
        for node in self._nodes.values():
            for member in node.members.values():
                if self._clock.now() - member.heard_at > patience_s:
                    self.drop(member.hello.keeper_id, "fell silent")

    def drop(self, keeper_id: int, reason: str) -> None:
        """Give up a keeper's node, if it is still a spare. Its other keepers stay connected."""
        if not self.expects(keeper_id):
            return
        node = self._nodes[keeper_id // self._node_ranks]
        node.is_lost = True
        self._log.add("spare_lost", host=node.host, reason=reason)
        self.on_lost(f"{node.host} {reason} while it waited")

    def take_early_losses(self) -> list[str]:
        """Hand over the losses from before `on_lost` was set."""
        losses, self._early_losses = self._early_losses, []
        return losses

    def count(self) -> int:
        """Return how many spares are left, or may still come."""
        return sum(not node.is_lost for node in self._nodes.values())

    def _is_whole(self, node: SpareNode) -> bool:
        return len(node.members) == self._node_ranks

    def _tell(self, local_index: int, order: messages.KeeperOrder) -> None:
        self._orders[local_index].append(order)
        for node in self._nodes.values():
            if member := node.members.get(local_index):
                member.link.send(order)
