from contextlib import ExitStack

import pytest

from tests.cluster.hosts import separate_hosts


@pytest.fixture
def on_hosts():
    """Call it with what `slurm/cluster up` takes, for the user of such a cluster."""
    with ExitStack() as stack:

        def start(*words, slurm="installed"):
            cluster = stack.enter_context(separate_hosts(*words, slurm=slurm))
            return stack.enter_context(cluster.user())

        yield start
