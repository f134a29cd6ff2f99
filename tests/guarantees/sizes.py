"""Lengths of int32 arrays that take each route of a transfer."""

SMALL = 64  # Copied on the spot, or by the driver at the enqueue.
MEDIUM = 50_000  # One driver command.
LARGE = 1_300_001  # Two staging slabs, the second one partly filled.
SIZES = (SMALL, MEDIUM, LARGE)
