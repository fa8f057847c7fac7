import io
import pickle
import sys
from types import ModuleType, SimpleNamespace

import cloudpickle
import pytest

import hpcseq
from hydra_plugins.hpcseq_launcher._job import _JobUnpickler


def test_a_task_that_mentions_the_name_of_a_module_that_has_moved_still_loads(monkeypatch):
    def task(config):
        return hpcseq.UsageError(config.scheduler)

    with monkeypatch.context() as then:
        then.setitem(sys.modules, "hpcseq.scheduler", ModuleType("hpcseq.scheduler"))
        stored = cloudpickle.dumps(task)
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(stored)
    loaded = _JobUnpickler(io.BytesIO(stored)).load()
    assert str(loaded(SimpleNamespace(scheduler="cosine"))) == "cosine"
