"""`cluster.max_parallel` over all the arrays of a sweep. Slurm throttles only within one."""

_MAX_AWAITED = 200


class Throttle:
    """Arrays go in waves that fit the limit together.

    A wave waits for all before it, since the last of those may be cancelled while it waits itself.
    """

    def __init__(self) -> None:
        self._before: list[str] = []
        self._wave: list[str] = []
        self._width = 0

    def dependency(self, limit: int | None, size: int) -> list[str]:
        if limit is None:
            return []
        jobs = self._before + ([] if self._fits(limit, size) else self._wave)
        return [f"afterany:{job}" for job in jobs[-_MAX_AWAITED:]]

    def add(self, limit: int | None, size: int, job: str) -> None:
        if limit is None:
            return
        if not self._fits(limit, size):
            self._before, self._wave, self._width = self._before + self._wave, [], 0
        self._wave.append(job)
        self._width += min(size, limit)

    def _fits(self, limit: int, size: int) -> bool:
        return self._width + min(size, limit) <= limit
