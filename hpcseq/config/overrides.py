"""Parses command-line overrides, and applies those of `hpcseq resume` to a frozen config."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from hpcseq.config import hydra_adapter
from hpcseq.config.compose import Composer, quote_numbers
from hpcseq.config.request import PLACEMENT_KEYS, as_values, lookup
from hpcseq.config.schema import Config
from hpcseq.errors import UsageError

_PARSER = OverridesParser.create()


@lru_cache(maxsize=4096)
def parse(line: str) -> Override:
    """Parse one override such as `seed=1,2`. The result is cached, so do not change it."""
    if "=" not in line and not line.startswith("~"):
        raise UsageError(f"{line!r} is not KEY=VALUE; put -- before a command to run")
    if re.match(r"[+~]*hydra[./]", line):
        raise UsageError(f"{line} would have no effect, since hpcseq launches by itself; drop it")
    try:
        with hydra_adapter.LOCK:
            return _PARSER.parse_overrides([quote_numbers(line)])[0]
    except HydraException:
        key = line.partition("=")[0]
        raise UsageError(
            f"cannot read the override {line!r}; quote a value that has special characters, "
            f"inside the shell's quotes: \"{key}='...'\""
        ) from None


class Amendment:
    """The overrides given to `hpcseq resume`.

    They may change only `PLACEMENT_KEYS`, since any other key would make it a different run.
    """

    def __init__(self, overrides: Sequence[str], composer: Composer) -> None:
        self._keys = [parse(line).key_or_group for line in overrides]
        self._values = as_values(composer.compose_unchecked(overrides)) if overrides else {}
        for key in self._keys:
            if not f"{key}.".startswith(tuple(f"{free}." for free in PLACEMENT_KEYS)):
                raise UsageError(
                    f"changing {key} makes another run; start it with `hpcseq run`, "
                    f"or resume with changes to {', '.join(PLACEMENT_KEYS)} only"
                )

    def applied_to(self, config: Config) -> Config:
        """Return a checked copy of the config, with only the overridden keys changed."""
        values = as_values(config)
        for key in self._keys:
            parent, _, last = key.rpartition(".")
            section: Any = lookup(values, parent) if parent else values
            section[last] = lookup(self._values, key)
        amended = msgspec.convert(values, Config)
        amended.check()
        return amended
