"""Debug mode: checking what kernels do to their arguments."""
