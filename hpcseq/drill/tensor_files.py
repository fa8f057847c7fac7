"""Reading files of tensors without torch, with a digest in the place of each tensor.

Equal tensors can be stored in different bytes: as views, in another order, or from another device.
Nothing that a pickle names is imported or run.
"""

import hashlib
import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hpcseq.runs.files import sha256

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npy")
SHARDS_INDEX = ".metadata"  # of a folder that torch.distributed.checkpoint wrote
_LEGACY_START = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)  # torch.save before it used zip
_DTYPES = {  # of torch's typed storages
    "Bool": "bool8",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class Digest(str):
    """Stands for a tensor or an array."""


def load(path: Path) -> Any:
    """Return what the file holds. One that is damaged or of an unknown kind is a single digest."""
    try:
        if path.name == SHARDS_INDEX:
            return _load_shards(path)
        with path.open("rb") as file:
            return _load_safetensors(file) if path.suffix == ".safetensors" else _load_torch(file)
    except Exception:  # unpickling can raise anything
        return Digest(sha256(path))


def leaves(value: Any, with_numbers: bool = False) -> dict[str, str]:
    """Return the digests in what `load` returned, by paths such as `['model']['bias']`."""
    return dict(_walk(value, "", with_numbers, ()))


def _walk(
    value: Any, path: str, with_numbers: bool, parents: tuple[int, ...]
) -> Iterator[tuple[str, str]]:
    if isinstance(value, Digest) or (with_numbers and isinstance(value, int | float)):
        yield path, repr(value)
    elif isinstance(value, _Object) and value.name == "_reconstruct":  # a NumPy array
        yield path, hashlib.sha256(ascii(value.state).encode()).hexdigest()
    elif isinstance(value, dict | list | tuple | _Object) and id(value) not in parents:
        if isinstance(value, _Object):
            children: Any = vars(value).items()
            with_numbers = False
        else:
            children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in children:
            yield from _walk(child, f"{path}[{key!r}]", with_numbers, (*parents, id(value)))


def _load_safetensors(file: IO[bytes]) -> dict[str, Digest]:
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    base, found = file.tell(), {}
    for name, tensor in header.items():
        start, end = tensor["data_offsets"]
        file.seek(base + start)
        found[name] = _digest(tensor["dtype"], tensor["shape"], file.read(end - start))
    return found


def _load_shards(index: Path) -> dict[str, Any]:
    with index.open("rb") as file:
        places = _Unpickler(file).load().state["storage_data"]
    found = {}
    for shard, place in places.items():
        with (index.parent / place.state["relative_path"]).open("rb") as file:
            file.seek(place.state["offset"])
            content = io.BytesIO(file.read(place.state["length"]))
        found[f"{shard.state['fqn']} at {shard.state.get('offset')}"] = _load_torch(content)
    return found


def _load_torch(file: IO[bytes]) -> Any:
    if file.read(len(_LEGACY_START)) == _LEGACY_START:
        return _load_legacy(file)
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            del entry.CRC  # so that it is not checked: torch can be told to compute none
        folder = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{folder}/data.pkl") as pickled:
            return _Unpickler(pickled, lambda key: archive.read(f"{folder}/data/{key}")).load()


def _load_legacy(file: IO[bytes]) -> Any:
    """Load torch's format from before zip. The storages follow the pickle, so it is read twice."""
    for _ in ("version", "system"):
        _Unpickler(file).load()
    start, survey, contents = file.tell(), _Unpickler(file), {}
    survey.load()
    for key in _Unpickler(file).load():
        count = int.from_bytes(file.read(8), "little")
        contents[key] = file.read(count * _item_bytes(survey.dtypes[key]))
    file.seek(start)
    return _Unpickler(file, contents.__getitem__).load()


class _Object:
    """Stands for any object in a pickle, and keeps the arguments and state that it is given."""

    name = ""
    arguments: Any
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "_Object":
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, None, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: list[Any]) -> None:
        self.items.update(enumerate(values, len(self.items)))

    def __repr__(self) -> str:
        return f"{self.name}{self.arguments}"


class _Storage(NamedTuple):
    dtype: str
    key: str


class _Unpickler(pickle.Unpickler):
    """Builds a `Digest` for each tensor, and an `_Object` for each instance of any other class."""

    def __init__(self, file: IO[bytes], read: Callable[[str], bytes] | None = None) -> None:
        super().__init__(file)
        self._read = read and lru_cache(maxsize=1)(read)  # views of a storage come in a row
        self.dtypes: dict[str, str] = {}  # of the storages

    def persistent_load(self, reference: Any) -> _Storage:
        _, kind, key, *_ = reference
        name = kind.name.removesuffix("Storage")
        self.dtypes[key] = _DTYPES.get(name, name.lower())
        return _Storage(self.dtypes[key], key)

    def find_class(self, module: str, name: str) -> Any:
        known: dict[str, Any] = {
            "OrderedDict": OrderedDict,
            "_rebuild_tensor_v2": self._tensor,
            "_rebuild_tensor_v3": self._tensor_with_dtype,
            "_rebuild_qtensor": self._tensor,
            "_rebuild_parameter": lambda tensor, *_: tensor,
            "_rebuild_from_type_v2": _subclass_tensor,
        }
        return known.get(name) or type("Object", (_Object,), {"name": name})

    def _tensor(self, storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any) -> Digest:
        content, size = b"", _item_bytes(storage.dtype)
        if self._read and all(shape):
            steps = [stride * size for stride in strides]
            view: Any = np.ndarray(shape, f"V{size}", self._read(storage.key), offset * size, steps)
            content = view.tobytes()
        return _digest(storage.dtype, shape, content)

    def _tensor_with_dtype(self, storage: _Storage, *rest: Any) -> Digest:
        offset, shape, strides, _requires_grad, _hooks, dtype, *_ = rest
        return self._tensor(storage._replace(dtype=dtype.name), offset, shape, strides)


def _subclass_tensor(rebuild: Any, _kind: Any, arguments: Any, attributes: Any) -> Any:
    """Rebuild a tensor with attributes. In a wrapper such as a DTensor, those hold the values."""
    tensor = rebuild(*arguments)
    return _Object(tensor, attributes) if leaves(attributes) else tensor


def _item_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def _digest(dtype: str, shape: Any, content: bytes) -> Digest:
    return Digest(f"{dtype}{list(shape)} {hashlib.sha256(content).hexdigest()}")
