"""Hazards, and which copy of the data is current. No I/O: neither pyopencl nor a loop."""
