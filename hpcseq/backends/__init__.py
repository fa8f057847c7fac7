"""All that differs between Slurm and one machine."""
