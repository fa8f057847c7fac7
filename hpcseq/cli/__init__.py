"""The `hpcseq` command line.

Each command is a module of its own name, whose `main(args)` calls `api`, prints through `display`,
and returns the exit code. `arguments` defines what they all take.
"""
