"""The address and the network interface over which ranks meet.

A host's own name often leads to loopback, or to an interface that its peers cannot reach. The
keepers have already met, so the ranks use the same route. Both the coordinator and the keepers call
this module.
"""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil

from hpcseq.config.schema import Cluster
from hpcseq.ipc.messages import Start
from hpcseq.runs.records import CheckResult

_CONNECT_S = 10


def master_address(cluster: Cluster, nodes: int, reached_at: str) -> str:
    """Choose MASTER_ADDR. Call it on the first node, which the others reached at `reached_at`."""
    if nodes > 1 and cluster.interface:
        return next(iter(_interfaces().get(cluster.interface, [])), reached_at)
    wanted = _users_master_address(cluster)
    return wanted if wanted and _leads_here(wanted, nodes) else reached_at


def default_variables(nodes: int, own_address: str) -> dict[str, str]:
    """Return the variable that points gloo at the interface with this node's address.

    gloo would otherwise go by the host's name. NCCL does not, and finds the fastest network itself.
    """
    names = [name for name, addresses in _interfaces().items() if own_address in addresses]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names and nodes > 1 else {}


def interface_variables(cluster: Cluster, nodes: int) -> dict[str, str]:
    """Return the variables that point gloo and NCCL at `cluster.interface`, if that is set."""
    name = cluster.interface
    if nodes == 1 or not name:
        return {}
    # Without the "=", NCCL takes the name for a prefix.
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}


def check(cluster: Cluster, nodes: int, master: str) -> list[CheckResult]:
    """Report a `cluster.interface` that this node lacks, or a MASTER_ADDR that is replaced."""
    if nodes > 1 and cluster.interface and cluster.interface not in _interfaces():
        text = f"cluster.interface={cluster.interface} has no address on this node"
        fix = f"choose from {', '.join(sorted(_interfaces()))}, or unset it"
        return [CheckResult("error", f"{text}; {fix}", "cluster.interface")]
    if (wanted := _users_master_address(cluster)) and wanted != master:
        text = f"your MASTER_ADDR={wanted} is replaced by {master}, where rank 0 can be reached"
        fix = "choose another network with cluster.interface" if nodes > 1 else "unset it"
        return [CheckResult("warning", f"{text}; {fix}")]
    return []


def check_route(cluster: Cluster, start: Start, keeper_port: int) -> list[CheckResult]:
    """Check, from another node, that a MASTER_ADDR of the user's choice leads to the first.

    Otherwise the ranks would wait for each other in silence for half an hour.
    """
    master = start.master_address
    if master == start.reached_at or _is_another_host(master, keeper_port):
        return []
    text = f"this node cannot reach rank 0 at {master}"
    if start.attempt > 1:  # the route may have worked before
        return [CheckResult("broken_host", f"{text}; check its network, and cluster.interface")]
    if cluster.interface:
        text += f", its address on cluster.interface={cluster.interface}"
        return [CheckResult("error", f"{text}; choose another, or unset it", "cluster.interface")]
    return [CheckResult("error", f"{text}, which is your MASTER_ADDR; unset it")]


def _is_another_host(address: str, port: int) -> bool:
    """Return whether a host answers at the address, and not this one, as on `lo` or `docker0`."""
    if _leads_here(address, nodes=1):
        return False
    try:
        socket.create_connection((address, port), _CONNECT_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


def _users_master_address(cluster: Cluster) -> str:
    return str(cluster.env.get("MASTER_ADDR", os.environ.get("MASTER_ADDR", "")))


def _leads_here(name: str, nodes: int) -> bool:
    """Return whether a name is this node's. One inherited from a surrounding job is another's."""
    with suppress(OSError, UnicodeError):
        address = str(socket.getaddrinfo(name, None)[0][4][0])
        if ip_address(address).is_loopback:
            return nodes == 1
        return any(address in addresses for addresses in _interfaces().values())
    return False


def _interfaces() -> dict[str, list[str]]:
    """Return each interface's addresses, IPv4 first."""
    found: dict[str, list[str]] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in sorted(entries, key=lambda entry: entry.family):
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                found.setdefault(name, []).append(entry.address)
    return found
