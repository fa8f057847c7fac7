"""What the submitting process does to runs: snapshot their code, submit, cancel and clean them."""
