"""Writes and reads `frozen.yaml`, the fully resolved config that a run keeps."""

from pathlib import Path

import msgspec
import yaml

from hpcseq.config.request import as_values
from hpcseq.config.schema import Config
from hpcseq.errors import UsageError

# libyaml is several times faster, but not every build of PyYAML has it.
_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CPUS_UNSET = "cpus_per_proc_is_default"  # marks a `cpus_per_proc: 1` that stands for "unset"


def dump(config: Config) -> str:
    """Return the config as plain YAML."""
    values = as_values(config)
    if config.resources.cpus_per_proc is None:  # programs that read the file expect a number
        values["resources"] |= {"cpus_per_proc": 1, _CPUS_UNSET: True}
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def load(path: Path) -> Config:
    """Read a config that `dump` wrote. Raises UsageError if the file is missing or damaged."""
    # Not through OmegaConf, which would read a literal `${x}` as an interpolation once more.
    try:
        values = yaml.load(path.read_bytes(), _Loader)
        config = msgspec.convert(values, Config)
    except (OSError, yaml.YAMLError, msgspec.ValidationError) as error:
        raise UsageError(
            f"cannot read {path} ({error}); the `hpcseq run` that made it writes it anew"
        ) from None
    if values.get("resources", {}).get(_CPUS_UNSET):
        config.resources.cpus_per_proc = None
    return config
