"""The config's schema, and the way from YAML files and overrides to a checked config.

`sweep.requests` is the way in. It composes each point of a sweep (`compose`), and returns a
`Request` for each, from which the run's id follows. A run stores its config with `frozen.dump`;
keepers and ranks read it back with `frozen.load`, and never import Hydra.
"""
