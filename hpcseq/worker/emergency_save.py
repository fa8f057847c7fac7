"""A rank's last duties when its gang is going down, done whatever its main thread is stuck in."""

import atexit
import faulthandler
import os
import sys
import threading
from collections.abc import Callable

from hpcseq.ipc.heartbeat import FROM_A_COLLECTIVE, EmergencySaveState
from hpcseq.worker import context, flight_recorder
from hpcseq.worker.threads import leave_signals_to_the_main_thread


class Alarm:
    def __init__(self) -> None:
        self.duties: list[Callable[[], None]] = []
        self._lock, self._heartbeat = threading.Lock(), context.heartbeat()
        flight_recorder.listen()
        if exit_watch := sys.modules.get("hpcseq_exit"):  # a keeper's sitecustomize imports it
            exit_watch.record.note_training()
        if shared := context.shared_memory_folder():
            bell = os.open(shared.emergency_save_fifo, os.O_RDWR)
            threading.Thread(target=self._listen, args=[bell], daemon=True).start()
            self._heartbeat.emergency_save = EmergencySaveState.ARMED
            atexit.register(self._at_exit)

    def _listen(self, bell: int) -> None:
        leave_signals_to_the_main_thread()
        os.read(bell, 1)
        self._do_duties()

    def _at_exit(self) -> None:
        """Under gloo a survivor raises, and may be on its way out before its keeper knows."""
        error = getattr(sys, "last_value", None)
        if error is None or FROM_A_COLLECTIVE.search(repr(error)):
            self._do_duties()
        with self._lock:
            return

    def _do_duties(self) -> None:
        with self._lock:
            self._heartbeat.emergency_save = EmergencySaveState.RUNNING
            faulthandler.cancel_dump_traceback_later()  # an exception's; the keeper has a deadline
            try:
                while self.duties:
                    self.duties.pop(0)()
            finally:
                self._heartbeat.emergency_save = EmergencySaveState.NONE
