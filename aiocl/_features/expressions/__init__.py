"""Kernels that are made from an expression."""
