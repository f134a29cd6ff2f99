"""`map_blocks`: a function over arrays of any size, block by block."""
