import pytest

from hpcseq.config.schema import Cluster
from hpcseq.supervise import network
from tests.harness import python

INTERFACES = {"lo": ["127.0.0.1"], "eth0": ["192.0.2.1"], "ib0": ["198.51.100.1", "fe80::1%ib0"]}


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setattr(network, "_interfaces", lambda: INTERFACES)
    monkeypatch.delenv("MASTER_ADDR", raising=False)


@pytest.mark.usefixtures("node")
@pytest.mark.parametrize(
    ("nodes", "interface", "wanted", "master", "levels"),
    [
        (2, None, None, "192.0.2.1", []),
        (2, "ib0", None, "198.51.100.1", []),
        (2, "ib9", None, "192.0.2.1", ["error"]),
        (1, "ib9", None, "192.0.2.1", []),
        (2, None, "198.51.100.1", "198.51.100.1", []),
        (2, None, "198.51.100.2", "192.0.2.1", ["warning"]),
        (2, None, "127.0.1.1", "192.0.2.1", ["warning"]),
        (1, None, "127.0.1.1", "127.0.1.1", []),
        (2, "eth0", "198.51.100.1", "192.0.2.1", ["warning"]),
    ],
)
def test_the_users_choice_is_followed_or_reported(nodes, interface, wanted, master, levels):
    cluster = Cluster(interface=interface, env={"MASTER_ADDR": wanted} if wanted else {})
    assert network.master_address(cluster, nodes, reached_at="192.0.2.1") == master
    assert [found.level for found in network.check(cluster, nodes, master)] == levels


@pytest.mark.usefixtures("node")
def test_gloo_takes_the_keepers_interface_and_nccl_only_a_chosen_one():
    assert network.default_variables(2, "192.0.2.1") == {"GLOO_SOCKET_IFNAME": "eth0"}
    assert network.default_variables(1, "127.0.0.1") == {}
    assert network.interface_variables(Cluster(interface="ib0"), 2)["NCCL_SOCKET_IFNAME"] == "=ib0"


def test_a_master_address_of_another_job_is_replaced_with_a_warning(user):
    user.env["MASTER_ADDR"] = "192.0.2.77"
    run = user.run(*python("import os; print(os.environ['MASTER_ADDR'])"))
    warning, printed = user("logs", run["id"]).stdout.splitlines()
    assert "MASTER_ADDR=192.0.2.77 is replaced by 127.0.0.1" in warning
    assert printed == "127.0.0.1"
