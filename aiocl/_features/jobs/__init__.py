"""Jobs that balance themselves over devices. Built on the public handles."""
