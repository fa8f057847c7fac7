"""The variables that set what torch's NCCL watchdog does after an error or a timeout."""

import math
from collections.abc import Mapping
from pathlib import Path

_MODE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_DUMP_PREFIX = "TORCH_FR_DUMP_TEMP_FILE"
# torch also reads these, but only if the newer name is unset.
_OLDER_NAMES = {_MODE: "NCCL_ASYNC_ERROR_HANDLING", _DUMP_PREFIX: "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"}
_NOTICE_S = 70  # NCCL may know of a lost node this long before its keeper is given up on
_TORCH_HEARTBEAT_S = 480  # torch's default


def defaults(deadline_s: float, dump_prefix: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that give a survivor `deadline_s` to save, but none set in `env`."""
    wait_s = deadline_s + _NOTICE_S
    values = {
        # End the process without aborting the communicators. Under torchrun's 1, an aborted
        # collective returns unreduced, and the program may apply and save that gradient.
        _MODE: 3,
        # The watchdog sleeps four times this long, and then ends the process.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": math.ceil(wait_s * 1000 / 4),
        # Another thread ends the process once the watchdog has been silent for this long.
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": max(_TORCH_HEARTBEAT_S, math.ceil(wait_s + _NOTICE_S)),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": 1,
        _DUMP_PREFIX: dump_prefix,
    }
    return {
        name: str(value)
        for name, value in values.items()
        if name not in env and _OLDER_NAMES.get(name) not in env
    }
