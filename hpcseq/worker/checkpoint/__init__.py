"""Saving and loading a rank's state."""
