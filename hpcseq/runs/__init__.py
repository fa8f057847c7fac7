"""Everything that hpcseq stores on disk. No other package knows the layout.

A `Root` holds a `RunFolder` for each run, and a `JobBatch` for each set of runs that were submitted
together. `records` defines their JSON files, and `files` makes reading and writing safe on NFS.
Every kind of process uses this package, and docs/formats.md describes what it stores.
"""
