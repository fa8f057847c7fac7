"""The built-in trainer with planned faults, on ranks that may share a GPU."""

import runpy

import devices

runpy.run_module("trainer")
print("contexts", devices.contexts())
