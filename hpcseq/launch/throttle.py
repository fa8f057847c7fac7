"""`cluster.max_parallel` over all the jobs of a sweep. Slurm throttles only within one array."""

_MAX_AWAITED = 200


class Throttle:
    """Groups job arrays into waves, each of which fits the limit.

    A wave waits for all before it, since the last of those may be cancelled while it waits itself.
    """

    def __init__(self) -> None:
        self._before: list[str] = []  # the jobs of earlier waves
        self._wave: list[str] = []
        self._width = 0  # how many runs the current wave may run at once

    def jobs_to_await(self, limit: int | None, size: int) -> list[str]:
        """Return the ids of the jobs that must end before an array of `size` runs starts."""
        if limit is None:
            return []
        jobs = self._before if self._fits(limit, size) else self._before + self._wave
        return jobs[-_MAX_AWAITED:]

    def add(self, limit: int | None, size: int, job: str) -> None:
        """Count an array that has been submitted."""
        if limit is None:
            return
        if not self._fits(limit, size):
            self._before += self._wave
            self._wave, self._width = [], 0
        self._wave.append(job)
        self._width += min(size, limit)

    def _fits(self, limit: int, size: int) -> bool:
        return self._width + min(size, limit) <= limit
