"""What a run's processes tell each other: messages, shared memory and environment variables."""
