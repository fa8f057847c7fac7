"""The adapter for torch: no other module of hpcseq uses a private name of torch's.

torch may change these names in any release, so check this file first after an upgrade. The tests
run on torch 2.13, and parts of them have run on 2.8 to 2.16 (see docs/tested.md). What needs CUDA
or NCCL has run only against stand-ins.
"""

import io
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib import import_module
from itertools import chain, compress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import signal_handling

_PICKLE_PROTOCOL = 2  # the one that `weights_only=True` reads
_STATE_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_MODULE_DICTS = attrgetter("_modules", "_parameters", "_buffers", "_state_dict_hooks")
_FLIGHT_RECORDER_DUMPERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
# Methods of a process group. torch has renamed those for a single tensor.
_COLLECTIVES = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier|end_coalescing)"
)


# Nested containers


def leaves(tree: object) -> list[Any]:
    """Return the values inside nested dicts, lists and tuples."""
    return _pytree.tree_leaves(tree)


def leaves_by_path(tree: object) -> dict[str, Any]:
    """Return the `leaves` by their paths, such as `['model']['weight']`."""
    return {_pytree.keystr(path): leaf for path, leaf in _pytree.tree_leaves_with_path(tree)}


def replace_leaves(tree: object, replacements: dict[str, Any]) -> Any:
    """Return a copy of the containers, with other leaves at the given paths."""
    return _pytree.tree_map_with_path(
        lambda path, leaf: replacements.get(_pytree.keystr(path), leaf), tree
    )


# Tensors and modules


def write_counts(tensors: list[Tensor]) -> list[int]:
    """Return autograd's counts of in-place writes. They miss those through `.data` or NumPy."""
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:  # an inference tensor has none
        return [0 if each.is_inference() else each._version for each in tensors]


def storage_if_alive(reference: StorageWeakRef) -> UntypedStorage | None:
    storage: UntypedStorage | None = UntypedStorage._new_with_weak_ptr(reference.cdata)
    return storage


def norms(tensors: list[Tensor], order: float) -> Tensor:
    """Return the norm of each tensor. On a GPU, those of one dtype share their kernels."""
    return torch.stack(torch._foreach_norm(tensors, order))


def parameters(module: nn.Module) -> list[Tensor]:
    """Return a module's parameters, several times as fast as torch does. Tied ones repeat."""
    modules, seen = [module], {id(module)}
    for each in modules:
        for child in each._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return [found for each in modules for found in each._parameters.values() if found is not None]


def plain_module_state(module: nn.Module) -> dict[str, Tensor] | None:
    """Return a module's parameters and persistent buffers, without calling its `state_dict`.

    Returns None if a hook or an override may put anything else into the `state_dict`.
    """
    found = {}
    for path, part in module.named_modules(remove_duplicate=False):
        if hasattr(part, "_fsdp_wrapped_module"):  # its `state_dict` is a collective
            return dict(module.named_parameters())
        kind = type(part)
        if part._state_dict_hooks or any(
            getattr(kind, name) is not getattr(nn.Module, name) for name in _STATE_METHODS
        ):
            return None
        prefix = f"{path}." if path else ""
        for name, each in (*part._parameters.items(), *part._buffers.items()):
            if each is not None and name not in part._non_persistent_buffers_set:
                found[prefix + name] = each
    return found


# The format of `torch.save`


def pickle_without_storages(
    state: object, replacements: Mapping[int, Tensor]
) -> tuple[bytes, list[UntypedStorage]]:
    """Return a state's `data.pkl` as `torch.save` writes it, and the storages that it numbers.

    They are marked as the CPU's. `replacements` are saved for the tensors that have those ids.
    """
    storages: dict[object, tuple[str, UntypedStorage]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, torch.TypedStorage):
                storage, count = item._untyped_storage, item._size()
                kind = getattr(torch, item._pickle_storage_type())
            elif isinstance(item, UntypedStorage):
                storage, count, kind = item, item.nbytes(), UntypedStorage
            else:
                return None
            # torch loads a record with one type, so a storage that is viewed as two has two.
            key, _ = storages.setdefault((storage._cdata, kind), (str(len(storages)), storage))
            return "storage", kind, key, "cpu", count

        def reducer_override(self, item: Any) -> Any:
            if id(item) in replacements:
                return replacements[id(item)].__reduce_ex__(_PICKLE_PROTOCOL)
            return NotImplemented

    Pickler(pickled := io.BytesIO(), _PICKLE_PROTOCOL).dump(state)
    found = [storage for _, storage in storages.values()]
    storages.clear()  # the class is in a reference cycle, and would keep both alive
    replacements = {}
    return pickled.getvalue(), found


def module_registries(modules: list[nn.Module]) -> tuple[list[Any], object]:
    """Return all that `plain_module_state` reads of these modules: their dicts, and the rest."""
    dicts = list(chain.from_iterable(map(_MODULE_DICTS, modules)))
    with_buffers = compress(modules, dicts[2::4])
    unsaved = [set(each._non_persistent_buffers_set) for each in with_buffers]
    kinds = list(map(type, modules))
    methods = {kind: attrgetter(*_STATE_METHODS)(kind) for kind in set(kinds)}
    return dicts, (unsaved, kinds, methods)


def concatenate(tensors: list[Tensor]) -> Tensor:
    """Return the values of tensors of one dtype and device as a vector. One alone may be a view."""
    with torch._C._DisableAutocast():  # which refuses to join halves of the other kind
        joined: Tensor = torch._C._nn.flatten_dense_tensors(tensors)
    return joined


@contextmanager
def without_zip_crcs() -> Iterator[None]:
    """Have this thread's `torch.save` skip the CRCs, which take most of its time.

    `torch.load` never checks them. Where torch has one setting for all threads, they stay.
    """
    config = import_module("torch.utils.serialization.config")
    setting = config._config["save.compute_crc32"].user_override
    if not isinstance(setting, ContextVar):
        yield
        return
    before = setting.set(False)
    try:
        yield
    finally:
        setting.reset(before)


# Autograd


def is_in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def call_after_backward(callback: Callable[[], None]) -> None:
    """Queue a call for the end of this backward pass. One that is queued from there goes last."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# torch.compile


def never_compile(function: Any, *, may_inline: bool = False) -> None:
    """Have a function run as it is. Unlike `torch.compiler.disable`, this imports no compiler.

    With `may_inline` it is still traced as a part of its caller, and so breaks no graph.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = not may_inline


# Data loaders


class IteratorState(NamedTuple):
    """What an iterator of a `DataLoader` reads, and how far it has got."""

    dataset: object
    sampler: object
    batches_read: int


def loader_iterator_classes() -> tuple[type, ...]:
    return dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter


def iterator_state(iterator: Any) -> IteratorState:
    return IteratorState(iterator._dataset, iterator._index_sampler, iterator._num_yielded)


def index_sampler(loader: DataLoader[Any]) -> object:
    """Return the sampler that the loader really reads: its batch sampler, if it has one."""
    return loader._index_sampler


def has_started_persistent_workers(loader: DataLoader[Any]) -> bool:
    return loader._iterator is not None


def call_in_new_loader_workers(hook: Callable[[], None]) -> None:
    """Have each forked loader worker call `hook`, just after torch has set its signal handlers."""
    module: Any = signal_handling
    set_handlers = module._set_worker_signal_handlers

    def set_handlers_and_call_hook() -> None:
        set_handlers()
        hook()

    module._set_worker_signal_handlers = set_handlers_and_call_hook


# torch.distributed


def nccl_backends() -> list[Any]:
    """Return the NCCL backend of each process group that has one."""
    if not (torch.cuda.is_initialized() and dist.is_nccl_available()):
        return []
    gpu, groups = torch.device("cuda"), dist.distributed_c10d._world.pg_map
    backends = [group._get_backend(gpu) for group in groups if gpu in group._device_types]
    nccl = torch._C._distributed_c10d.ProcessGroupNCCL
    return [backend for backend in backends if isinstance(backend, nccl)]


def collective_methods() -> list[tuple[Any, str]]:
    """Return the owner and name of each function in which a rank or its stream waits for peers.

    gloo waits in `Work.wait`. NCCL puts a blocking collective straight into the current stream.
    """
    found: list[tuple[Any, str]] = [(dist.Work, "wait")]
    found += [(dist.ProcessGroup, n) for n in vars(dist.ProcessGroup) if _COLLECTIVES.match(n)]
    found += [(dist, "_broadcast_coalesced")]  # of DDP's buffers, before a forward pass
    return [(owner, name) for owner, name in found if name in vars(owner)]


def dump_flight_recorder(backend: str) -> bytes | None:
    """Return the record of the latest collectives of "gloo" or "nccl", if torch can give it."""
    try:
        dumper = getattr(torch._C._distributed_c10d, _FLIGHT_RECORDER_DUMPERS[backend])
        # For stack traces torch imports its compiler, which takes seconds.
        dump: bytes = dumper(includeStackTraces=False)
    except (AttributeError, RuntimeError):
        return None  # a build without NCCL lacks its dumper, and after a CUDA error it raises
    return dump


def shard_writer(folder: Path, create: Callable[[Path], AbstractContextManager[Any]]) -> Any:
    """Return a storage writer for `torch.distributed.checkpoint` that takes no CUDA stream.

    It opens its files with `create`, which must sync them.
    """
    filesystem = import_module("torch.distributed.checkpoint.filesystem")
    # Copying ahead takes a CUDA stream in the saving thread, whose device is 0, so every rank
    # would open a context on GPU 0.
    writer = filesystem.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
    writer.fs.create_stream = lambda path, _mode: create(Path(path))
    # torch would make the parents too, and so bring back a fenced attempt's staging folder.
    writer.fs.mkdir = lambda path: Path(path).mkdir(exist_ok=True)
    return writer


def with_local_tensor(shard: Any, local: Tensor) -> Any:
    """Return a DTensor like this one around another local tensor, which stays on its device."""
    return type(shard)(local, shard._spec, requires_grad=False)
