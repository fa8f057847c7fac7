import os
import sys

import pytest
import torch

from hpcseq.worker.checkpoint.host_memory import HostMemory


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux wipes pages at a fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_gets_none_of_the_copy():
    copy = HostMemory().copy([torch.ones(10_000)])[0].numpy()
    if not (child := os.fork()):
        os._exit(int(copy.any()))
    assert os.waitpid(child, 0)[1] == 0
    assert copy.all()
