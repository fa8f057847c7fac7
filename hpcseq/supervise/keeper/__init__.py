"""The process that starts, watches and ends one rank."""
