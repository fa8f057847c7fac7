"""The versions that a submission records, and that each node compares with its own."""

import platform
from functools import cache
from importlib import metadata

_PACKAGES = ("hpcseq", "numpy", "sentencepiece", "submitit", "torch")


@cache
def installed() -> dict[str, str]:
    """Return the versions of Python and of the packages that matter, "none" for a missing one."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "none"
    return found
