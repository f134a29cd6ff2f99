"""The only caller of pyopencl. It knows nothing of loops, Ops or dependencies."""
