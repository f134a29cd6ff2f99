"""A Flask app whose views use the device, from the server's threads and with no event loop.

    python examples/flask_app.py
    curl 127.0.0.1:5000/softmax --json '[1, 2, 3]'

A server that forks its workers must call `open_app` in each, after the fork.
"""

import argparse
import atexit
import contextlib

import flask
import numpy as np
from werkzeug.exceptions import BadRequest, GatewayTimeout, HTTPException, ServiceUnavailable

import aiocl

MOST_BYTES = 1 << 20
TIMEOUT = 10.0


def create_app(rt: aiocl.Runtime) -> flask.Flask:
    largest = rt.wait(rt.reduction("float32", "-INFINITY", "fmax(a, b)"))
    total = rt.wait(
        rt.reduction(
            "float32", "0", "a + b", "exp(x[i] - top[0])", "const float *x, const float *top"
        )
    )
    normalise = rt.wait(
        rt.elementwise(
            "float *x, const float *top, const float *sum", "x[i] = exp(x[i] - top[0]) / sum[0]"
        )
    )
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MOST_BYTES

    @app.post("/softmax")
    def softmax() -> list[float]:
        numbers = numbers_in(flask.request)
        try:
            # If the wait times out, leaving the scope takes back the work that has not begun.
            with rt.scope():
                x, top, sum_ = rt.array(numbers), rt.empty((), "float32"), rt.empty((), "float32")
                largest(rt.auto, x, out=top)
                total(rt.auto, x, top, out=sum_)
                normalise(rt.auto, x, top, sum_)
                return rt.wait(x.read(), TIMEOUT).tolist()
        except TimeoutError:
            raise GatewayTimeout(f"No answer within {TIMEOUT:g} s.") from None
        except aiocl.Error as error:
            raise ServiceUnavailable(str(error)) from None

    @app.errorhandler(HTTPException)
    def refusal(error: HTTPException) -> tuple[dict[str, object], int]:
        return {"detail": error.description}, error.code or 500

    return app


def numbers_in(request: flask.Request) -> np.ndarray:
    with contextlib.suppress(RecursionError):
        body = request.get_json()
        if isinstance(body, list) and all(type(n) in (int, float) and abs(n) < 1e38 for n in body):
            return np.array(body, "float32")
    raise BadRequest("The body must be a JSON list of numbers, each between -1e38 and 1e38.")


def open_app() -> flask.Flask:
    """With a runtime that lasts as long as the process, for a server such as gunicorn."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return create_app(stack.enter_context(aiocl.Runtime()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve POST /softmax on 127.0.0.1.")
    parser.add_argument("--port", type=int, default=5000, help="0 picks a free one (5000)")
    options = parser.parse_args()
    if not 0 <= options.port <= 65535:
        parser.error("--port must be from 0 to 65535")
    try:
        open_app().run("127.0.0.1", options.port)
    except aiocl.Error as error:
        raise SystemExit(f"error: {error}") from None
