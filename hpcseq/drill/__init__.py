"""Rehearsing faults on a run, and comparing it with an undisturbed one."""
