"""Where release 0.1 had UsageError. The pickles of queued Hydra jobs may name it here."""

from hpcseq.errors import UsageError

__all__ = ["UsageError"]
