"""From the ranks' logs and exit codes to the cause of a failure."""
