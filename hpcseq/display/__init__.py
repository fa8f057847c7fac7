"""Tables, progress and explanations, for the commands and the Hydra plugin."""
