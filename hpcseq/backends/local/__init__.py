"""This machine as a backend. Its scheduler is the process in `hpcseq.launch.local_queue`."""
