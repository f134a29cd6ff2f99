"""Serve nearest-neighbour search: POST /search, PUT /rows/{row}."""

from pathlib import Path

import numpy as np

from examples.search_service.app import LIMITS, create_app
from examples.search_service.index import check_matrix
from examples.serving import command_line, limits_of, positive, serve


def main() -> None:
    parser = command_line("search_service", __doc__, LIMITS)
    parser.add_argument("matrix", nargs="?", type=Path, help="a .npy file, which is never written")
    parser.add_argument("--rows", type=positive(int), default=100_000, help="without a file")
    parser.add_argument("--dims", type=positive(int), default=128, help="without a file")
    parser.add_argument("--max-batch", type=positive(int), default=64, help="queries in a batch")
    options = parser.parse_args()
    if options.matrix is None:
        matrix = np.random.default_rng(0).standard_normal((options.rows, options.dims), np.float32)
    else:
        try:
            matrix = np.lib.format.open_memmap(options.matrix, mode="r")
            check_matrix(matrix)
        except (OSError, ValueError) as error:
            parser.error(f"cannot use {options.matrix} as a .npy matrix: {error}")
    serve(create_app(matrix, limits_of(options), options.devices, options.max_batch), options)


if __name__ == "__main__":
    main()
