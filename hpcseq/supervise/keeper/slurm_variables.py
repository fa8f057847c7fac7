"""Slurm's variables for a rank of a job that has spare nodes.

Programs take their rank and the world's size from these too. srun's own values count the spares,
and number each task by the node that it started on.
"""

import os

from hpcseq.ipc.messages import Start


def without_spares(start: Start) -> dict[str, str]:
    """Return the variables to change, as srun would set them on the ranks' nodes alone."""
    if not start.hosts:
        return {}
    node_ranks = start.world_size // start.nodes
    first = start.rank - start.local_rank
    values = {
        ("PROCID",): start.rank,
        ("NODEID",): start.node,
        ("GTIDS",): ",".join(map(str, range(first, first + node_ranks))),
        ("NTASKS", "NPROCS", "STEP_NUM_TASKS"): start.world_size,
        ("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES"): start.nodes,
        ("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"): f"{node_ranks}(x{start.nodes})",
        ("NODELIST", "JOB_NODELIST", "STEP_NODELIST"): ",".join(start.hosts),
    }
    named = {f"SLURM_{name}": str(value) for names, value in values.items() for name in names}
    return {name: value for name, value in named.items() if name in os.environ}
