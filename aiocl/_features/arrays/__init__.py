"""NumPy's operators, functions and reductions on Buffers, and strided views."""
