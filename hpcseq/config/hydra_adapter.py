"""The only module that uses Hydra's private names. Tried with Hydra 1.3.2 and 1.3.8.

Hydra's public `compose` works on one global instance, which belongs to the user's app when hpcseq
is called from one. So hpcseq makes a config loader of its own, and that class is private.
Nothing in hpcseq uses a private name of OmegaConf.
"""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

# Hold this around every use of Hydra and OmegaConf, which are not thread-safe. Hydra creates its
# singletons without a lock, and swaps the warning filters while it scans for plugins. The parsers
# of overrides and of interpolations fill caches that all threads share.
LOCK = threading.RLock()


class FileSource(FileConfigSource):
    """Hydra's source for a folder of config files, extended to find `.yml` files too."""

    def file_of(self, config_path: str) -> Path:
        """Return the file of a config such as `model/tiny`."""
        return Path(self.path, self._normalize_file_name(config_path))

    def header_of(self, text: str) -> dict[str, str | None]:
        """Return the directives at the top of a file, such as `# @package _global_`."""
        return self._get_header_dict(text)

    def _normalize_file_name(self, filename: str) -> str:  # type: ignore[override]
        if filename.endswith((".yaml", ".yml")):
            return filename
        short, usual = f"{filename}.yml", f"{filename}.yaml"
        return short if self.is_config(short) and not self.is_config(usual) else usual


def config_loader(
    source: type[FileSource], folders: Sequence[tuple[str, Path]], schemas: Mapping[str, type]
) -> ConfigLoader:
    """Make a config loader that leaves Hydra's global instance alone.

    Args:
        source: The class that reads the config files.
        folders: The name and the path of each config folder. The first that has a config wins.
        schemas: Dataclasses by the path that config files use for them, as in `model/lstm_schema`.
    """
    with LOCK:
        Plugins.instance()  # registers Hydra's own sources and defaults
        SourcesRegistry.instance().register(source)
        for path, schema in schemas.items():
            group, _, name = path.rpartition("/")
            ConfigStore.instance().store(name, schema, group=group or None)
        search_path = ConfigSearchPathImpl()
        search_path.append("hydra", "pkg://hydra.conf")
        for provider, folder in folders:
            search_path.append(provider, f"{source.scheme()}://{folder}")
        search_path.append("schema", "structured://")
        return ConfigLoaderImpl(search_path)
