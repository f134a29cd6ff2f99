"""`python -m aiocl`."""

import sys

from aiocl._features.cli import main

if __name__ == "__main__":
    sys.exit(main())
