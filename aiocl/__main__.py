"""`python -m aiocl`."""

import sys

from aiocl._cli import main

if __name__ == "__main__":
    sys.exit(main())
