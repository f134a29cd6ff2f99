"""Nearest-neighbour search over a matrix that stays on the devices."""
