import pytest

from hpcseq.backends.slurm.commands import SlurmError

FAILED = "sbatch: error: Batch job submission failed: "


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (FAILED + "Unable to contact slurm controller (connect failure)", "unreachable"),
        (FAILED + "Socket timed out on send/recv operation", "unreachable"),
        ("sbatch: error: QOSMaxSubmitJobPerUserLimit", "over_limit"),
        (FAILED + "Resource temporarily unavailable", "queue_full"),
        ("slurm_load_jobs error: Invalid job id specified", "unknown_job"),
        ("sbatch: error: invalid partition specified: gpu", "unknown_partition"),
        ("allocation failure: Requested node configuration is not available", "no_nodes"),
        ("sbatch: unrecognized option '--nonsense=1'", "other"),
    ],
)
def test_slurms_errors_are_classified(message, kind):
    error = SlurmError(message)
    assert error.kind == kind
    assert (error.is_transient, error.is_over_limit) == (
        kind == "unreachable",
        kind == "over_limit",
    )
