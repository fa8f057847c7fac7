"""The soak's fault for a restart from memory: its writer loses power in the middle of the write."""

import json
import time
from contextlib import suppress

FAULT = "power loss in the write behind"
_WAIT_S = 60


def strike(site, run, attempt, outage_s):
    """Power off the node that writes the step which a killed attempt has left in memory.

    Return whether that cut the write short. There may be no such step, or the write may be faster.
    """
    file_clients = site.file_clients()  # looking for them takes longer than the write
    deadline = time.monotonic() + _WAIT_S
    while not (began := _logged(run, attempt + 1, "write_behind_began")):
        if not _may_write(run, attempt + 1) or time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    step, host = began[0]["step"], began[0]["host"]
    file_clients[host].suspend()  # the node writes no more from now, though `power-off` is slow
    with site.undone("power-off", "power-on", host):
        is_durable = run.checkpoints.last_step() >= step
        time.sleep(outage_s)
    ended = _logged(run, attempt + 1, "write_behind_ended")
    # The log alone would not do: it lags, and the node may be the one that writes it.
    return not is_durable and not any(each["host"] == host for each in ended)


def _may_write(run, number):
    """Return whether this attempt may yet write behind: it is due, or its step is not on disk."""
    last = run.last_attempt()
    if last.number < number:
        return not last.decision or last.decision.action == "restart"
    return not last.decision and run.checkpoints.last_step() < last.from_step


def _logged(run, attempt, event):
    with suppress(FileNotFoundError):
        *lines, _ = run.events_file(attempt).read_text().split("\n")
        return [json.loads(line) for line in lines if f'"event":"{event}"' in line]
    return []
