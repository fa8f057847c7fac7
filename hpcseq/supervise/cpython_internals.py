"""A keeper's adapter for CPython: the one private name that its process uses.

The tests run on CPython 3.11. A Python that no longer has the name is not harmed by it.
"""

import subprocess


def avoid_vfork() -> None:
    """Make `subprocess` use fork.

    Before Python 3.11.5, vfork stops every thread until the exec, which may wait for a file server.
    """
    subprocess._USE_VFORK = False  # type: ignore[misc]
