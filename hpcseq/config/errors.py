"""Keeps `UsageError` importable from here, where release 0.1's pickled Hydra jobs look for it."""

from hpcseq.errors import UsageError

__all__ = ["UsageError"]
