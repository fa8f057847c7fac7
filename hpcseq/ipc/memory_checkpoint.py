"""A checkpoint in memory, and the socket through which a rank and its keeper pass it.

It is two sealed memfds, which nobody can change and which the kernel frees with their last user.
They travel as open descriptors, so they also reach a rank in a container. Keepers and ranks may be
of different releases: only add fields, with defaults.
"""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

_ANSWER_S = 10
_MAX_BYTES = 1024  # of a request or an answer


class Label(msgspec.Struct, frozen=True):
    """Says which checkpoint it is. A run may reach one step twice, but not in one attempt."""

    step: int
    attempt: int  # that saved it
    best: int  # the step with the lowest score so far, or 0


class MemoryCheckpoint:
    """Owns two descriptors: of `objects.pt`, and of the other files as a msgpack table by path."""

    def __init__(self, label: Label, descriptors: Sequence[int]) -> None:
        self.label = label
        self.descriptors = list(descriptors)
        self.sizes = [os.fstat(each).st_size for each in descriptors]

    @property
    def objects_file(self) -> Path:
        """A path that leads this process to `objects.pt`."""
        return Path(f"/proc/self/fd/{self.descriptors[0]}")

    def other_files(self) -> dict[str, bytes]:
        content = Path(f"/proc/self/fd/{self.descriptors[1]}").read_bytes()
        return msgspec.msgpack.decode(content, type=dict[str, bytes])

    def duplicate(self) -> "MemoryCheckpoint":
        """Return the same memory under new descriptors, for a user that may outlast this one."""
        return MemoryCheckpoint(self.label, [os.dup(each) for each in self.descriptors])

    def close(self) -> None:
        """Close the descriptors. It is idempotent."""
        while self.descriptors:
            os.close(self.descriptors.pop())


class AskForRoom(msgspec.Struct, tag=True):
    """Asks whether the node can hold so many bytes."""

    size: int
    peak_mb: int = 0  # of a rank of this run, for a keeper that has not yet seen one train


class Hold(msgspec.Struct, tag=True):
    """Gives the keeper the checkpoint whose descriptors come with it."""

    label: Label


class Fetch(msgspec.Struct, tag=True):
    """Asks for the checkpoint that the keeper holds."""


class Answer(msgspec.Struct):
    is_granted: bool
    label: Label | None = None  # of the checkpoint whose descriptors come with it
    peak_mb: int = 0  # of the keeper's ranks


Request = AskForRoom | Hold | Fetch


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(
    connection: socket.socket, message: Request | Answer, descriptors: Sequence[int] = ()
) -> None:
    socket.send_fds(connection, [msgspec.json.encode(message)], descriptors)


def receive(connection: socket.socket, kind: Any) -> tuple[Any, list[int]]:
    """Return the next message and its descriptors. Raises OSError if there is no such message."""
    content, descriptors, flags, _ = socket.recv_fds(connection, _MAX_BYTES, 2)
    try:
        if flags & socket.MSG_CTRUNC:
            raise msgspec.DecodeError("too many files are open")
        message = msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        for each in descriptors:
            os.close(each)
        raise OSError(f"a message about a checkpoint in memory is unreadable: {error}") from None
    for each in descriptors:
        os.set_inheritable(each, False)
    return message, descriptors


def ask(path: Path, request: Request, descriptors: Sequence[int] = ()) -> tuple[Answer, list[int]]:
    """Put a request to the keeper at this socket. One that is older or out of reach refuses."""
    try:
        with new_socket() as connection:
            connection.settimeout(_ANSWER_S)
            connection.connect(str(path))
            send(connection, request, descriptors)
            return receive(connection, Answer)
    except OSError:
        return Answer(is_granted=False), []
