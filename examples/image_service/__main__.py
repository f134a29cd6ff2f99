"""Serve a photo filter: a page at /, and POST /filter."""

from examples.image_service.app import LIMITS, MAX_PIXELS, PIXELS_AT_ONCE, create_app
from examples.serving import command_line, limits_of, positive, serve


def main() -> None:
    parser = command_line("image_service", __doc__, LIMITS)
    parser.add_argument("--max-pixels", type=positive(int), default=MAX_PIXELS, help="more get 413")
    parser.add_argument(
        "--pixels-at-once", type=positive(int), default=PIXELS_AT_ONCE, help="more wait"
    )
    options = parser.parse_args()
    serve(
        create_app(limits_of(options), options.devices, options.max_pixels, options.pixels_at_once),
        options,
    )


if __name__ == "__main__":
    main()
