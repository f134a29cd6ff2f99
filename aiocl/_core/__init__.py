"""What must wait for what, and where the current data is. No I/O: no driver, loop or thread."""
