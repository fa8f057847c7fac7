"""The Hydra plugin behind `hydra/launcher=hpcseq`.

Hydra imports every module of this package into every app, except those whose names begin with `_`.
"""
