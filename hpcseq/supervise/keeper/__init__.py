"""The keeper: the process that starts, watches and ends one rank, on its coordinator's orders.

`keeper` takes the orders. Before a rank starts, `checks`, `gpu_check` and `prefix` check the node,
and `environment` and `nccl` make the rank's command and variables. `starter` starts the rank, and
`rank` follows it to its end, with the help of `channels` and `process_tree`.
"""
