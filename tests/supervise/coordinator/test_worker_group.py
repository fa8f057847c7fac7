import asyncio

import msgspec
import pytest

from hpcseq.backends.local.allocation import LocalAllocation
from hpcseq.backends.protocol import Task
from hpcseq.ipc import messages
from hpcseq.runs.events import EventLog
from hpcseq.runs.folder import RunFolder
from hpcseq.supervise.coordinator.worker_group import WorkerGroup


def line(message):
    return msgspec.json.encode(message) + b"\n"


def test_a_stranger_learns_and_changes_nothing_and_a_whole_group_closes_its_port(tmp_path):
    task = Task(RunFolder(tmp_path), 1, LocalAllocation("a"), 0, 1, 0, 0, 0, 1, 1)
    rendezvous_file = task.run.rendezvous_file(1, "a")
    rendezvous_file.parent.mkdir(parents=True)
    cancel = line(messages.Signalled("SIGINT"))

    async def visit():
        group = WorkerGroup(task, patience_s=60, log=EventLog(task.run))
        await group.open()
        at = msgspec.json.decode(rendezvous_file.read_bytes(), type=messages.Rendezvous)
        for words in (line(messages.Hello("guess", 0, "x", 1)) + cancel, cancel, b"\xff\n"):
            reader, writer = await asyncio.open_connection(at.address, at.port)
            writer.write(words)
            assert await reader.read() == b""
            writer.close()
        assert (group.keepers, group.signals) == ({}, [])
        _, writer = await asyncio.open_connection(at.address, at.port)
        writer.write(line(messages.Hello(at.secret, 0, "x", 1)))
        await group.until(lambda: group.keepers)
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection(at.address, at.port)
        writer.close()

    asyncio.run(visit())
