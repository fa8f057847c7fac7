"""Slurm as a backend. No other package runs a Slurm command."""
