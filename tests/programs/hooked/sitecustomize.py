"""On PYTHONPATH, this deals the faults planned in $FAULTS to any rank that uses the worker API."""

import os

if "RANK" in os.environ:
    import faults

    from hpcseq.worker.step_controller import StepController

    end_step = StepController.end_step

    def faulty_end_step(controller):
        faults.strike(controller.step, os.environ["FAULTS"].split())
        return end_step(controller)

    StepController.end_step = faulty_end_step
