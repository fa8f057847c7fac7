"""Each rank gets its own state back, and a resume on other ranks is right or says why not."""

import sys

import pytest
import torch

from hpcseq.runs.checkpoints import RankIndex, rank_file
from hpcseq.worker.checkpoint import loading, state
from hpcseq.worker.peers import Peers
from tests.harness import REPOSITORY, User

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Four ranks save each layout, and check that new objects resume from it exactly."""
    user = User(tmp_path_factory.mktemp("layouts"))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = REPOSITORY / "tests/programs/layouts.py"
    user.shell(sys.executable, *torchrun, "--nproc-per-node=4", program)
    return user.home


def linear():
    return torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(4)))


def test_ranks_that_are_alike_leave_only_rank_0s_files(checkpoints):
    for layout in ("replicas", "gathered_on_rank_0"):
        assert {path.name for path in (checkpoints / layout).iterdir()} == {"objects.pt", "loop.pt"}
    assert RankIndex.read(checkpoints / "sharded_replicas") is None


def test_replicas_of_a_stage_share_a_file(checkpoints):
    index = RankIndex.read(checkpoints / "stages")
    assert index.owners == {"model": [0, 0, 2, 2], "optimizer": [0, 0, 2, 2]}
    assert [path.name for path in (checkpoints / "stages/ranks").glob("*.pt")] == ["2.pt"]


def test_a_ranks_file_leaves_out_what_rank_0_has(checkpoints):
    own = state.read(rank_file(checkpoints / "buffers", 3))
    kept = [key for key, value in own["model"]["state"].items() if value is not None]
    assert (list(own), kept) == (["model", "counter"], ["4.running_mean", "4.running_var"])


@pytest.mark.parametrize("layout", ["stages", "sharded_stages", "local_optimizer"])
def test_another_size_is_refused_if_weights_or_moments_would_be_lost(checkpoints, layout):
    optimizer = torch.optim.Adam(linear().parameters())
    with pytest.raises(ValueError, match=r"saved its own optimizer.*resume on 4 ranks"):
        loading.load({"optimizer": optimizer}, checkpoints / layout, Peers())


def test_another_size_goes_on_with_rank_0s_buffers_and_says_so(checkpoints, capfd):
    model = linear().append(torch.nn.BatchNorm1d(6))
    loading.load({"model": model}, checkpoints / "buffers", Peers())
    first = state.read(rank_file(checkpoints / "buffers", 0))["model"]
    torch.testing.assert_close(model.state_dict(), first, rtol=0, atol=0)
    assert "not exact: the state of model differed between the 4 ranks" in capfd.readouterr().err


def test_a_second_load_drops_the_old_moments_before_it_makes_the_new(checkpoints):
    optimizer, held = torch.optim.Adam(linear().parameters()), []
    optimizer.register_load_state_dict_pre_hook(lambda *_: held.append(len(optimizer.state)))
    for _ in range(2):
        loading.load({"optimizer": optimizer}, checkpoints / "replicas", Peers())
    assert (held, len(optimizer.state)) == ([0, 0], 8)


def test_zero_is_divided_anew_for_another_size(checkpoints):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        optimizer = ZeroRedundancyOptimizer(linear().parameters(), torch.optim.Adam)
        loading.load({"optimizer": optimizer}, checkpoints / "zero", Peers())
    finally:
        dist.destroy_process_group()
    unsharded = state.read(rank_file(checkpoints / "replicas", 0))["optimizer"]
    assert optimizer.param_groups[0]["lr"] == 0.1
    moments = [optimizer.optim.state[each] for each in optimizer.param_groups[0]["params"]]
    torch.testing.assert_close(moments, list(unsharded["state"].values()), rtol=0, atol=0)
