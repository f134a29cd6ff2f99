"""The public objects. They check arguments, and do little else."""
