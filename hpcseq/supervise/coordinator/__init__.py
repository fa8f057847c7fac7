"""The coordinator: the part of keeper 0's process that directs all the keepers.

`restart_loop` is its main loop. `worker_group` holds the connections, and `stopping` and
`time_limit` watch for a reason to stop. `attempt` decides what happens within an attempt, and
`attempt_driver` carries that out. `finalize` closes the attempt, and `policy` decides what follows.
`own_checkpoints` protects the files of a program that saves by itself.
"""
