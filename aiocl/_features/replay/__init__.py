"""Recording commands, and running them again in batches."""
