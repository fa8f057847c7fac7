"""On PYTHONPATH, this deals the faults planned in $FAULTS to any rank that uses the worker API."""

import os

if "RANK" in os.environ:
    import faults

    from hpcseq.worker.step_controller import Pacer

    end_step = Pacer.end_step

    def faulty_end_step(pacer):
        faults.strike(pacer.step, os.environ["FAULTS"].split())
        return end_step(pacer)

    Pacer.end_step = faulty_end_step
