"""Config files for Hydra, read as their authors meant them."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_origin

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from hpcseq.config.hydra_adapter import FileSource
from hpcseq.config.schema import Config, is_text_key
from hpcseq.errors import UsageError

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)",
    "merge": "<<",
}


def _sections(schema: Any, prefix: str = "") -> Iterator[str]:
    """Yield the keys that hold other keys, or a list."""
    for field in fields(schema):
        if is_dataclass(field.type):
            yield from _sections(field.type, f"{prefix}{field.name}.")
        if is_dataclass(field.type) or get_origin(field.type) in (dict, list):
            yield prefix + field.name


_SECTIONS = {*_sections(Config), "model", "defaults", "hydra", "hydra.sweeper"}
_MUST_HOLD_KEYS = {  # no schema checks these
    "hydra": "put keys under it, or remove it",
    "model": "choose a model under `defaults:`, as in `- override /model: lstm`",
}


class _Loader(yaml.SafeLoader):
    """Keeps as text what YAML 1.1 turns into something else: `on`, `no`, `12:00:00`, `0123`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(f"({text})$")) for tag, text in _SCALARS.items()
        ]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.YAMLError(f"it sets {repeated} twice")
        return super().construct_mapping(node, deep)


class YamlSource(FileSource):
    @staticmethod
    def scheme() -> str:
        return "hpcseq"

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.file_of(config_path)
        text = _read_text(file)
        header = self.header_of(text)
        if config_path.startswith("experiment/"):  # it has no keys of its own
            header["package"] = header["package"] or "_global_"
        package = header["package"] or config_path.rpartition("/")[0].replace("/", ".")
        try:
            loader = _Loader(text)
            if node := loader.get_single_node():
                _adapt(node, package.removeprefix("_global_").lstrip("."), file)
            content = (node and loader.construct_document(node)) or {}
        except yaml.YAMLError as error:
            problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
            raise UsageError(f"{file} is not valid YAML; fix this: {problem}") from None
        except RecursionError:
            raise UsageError(f"{file} has a value that holds itself; remove that alias") from None
        if not isinstance(content, dict):
            raise UsageError(f"{file} holds no keys; write its lines as `key: value`")
        return ConfigResult(
            config=OmegaConf.create(content),
            path=self.full_path(),
            provider=self.provider,
            header=header,
        )


def _adapt(node: yaml.Node, key: str, file: Path) -> None:
    """Keep a text key's numbers as text, and drop sections that have nothing under them."""
    if isinstance(node, yaml.MappingNode):
        for name, inner in list(node.value):
            inner_key = f"{key}.{name.value}".lstrip(".")
            is_blank = inner.tag.endswith(":null") and not inner.value
            is_section = isinstance(inner, yaml.MappingNode) or "${" in inner.value
            if is_blank and inner_key in _SECTIONS:
                node.value.remove((name, inner))
            elif inner_key in _MUST_HOLD_KEYS and not is_section:
                raise UsageError(f"{file} gives {inner_key} a value; {_MUST_HOLD_KEYS[inner_key]}")
            else:
                _adapt(inner, inner_key, file)
    elif isinstance(node, yaml.SequenceNode):
        for inner in node.value:
            _adapt(inner, key, file)
    elif is_text_key(key) and node.tag.endswith((":int", ":float")):
        node.tag = "tag:yaml.org,2002:str"


def _read_text(file: Path) -> str:
    try:
        raw = file.read_bytes()
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {file} ({error.strerror}); check its permissions") from None
