"""Keeper 0's duties: the worker group, each attempt, and the restart policy."""
