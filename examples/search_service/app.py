"""The search service's routes."""

from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from numpy.typing import NDArray
from pydantic import BaseModel, FailFast, Field, StrictFloat, StrictInt

from examples.search_service.index import BadInput, open_index
from examples.serving import Limits, make_app, refusal

LIMITS = Limits(max_body=1 << 20, max_requests=128, timeout=10.0)


class Row(BaseModel):
    # Or an error would be made for every bad element, which takes seconds for 1 MB of them.
    vector: list[StrictFloat] = Field(fail_fast=True)


class Rows(BaseModel):
    first: StrictInt
    vectors: list[Annotated[list[StrictFloat], FailFast()]] = Field(fail_fast=True)


class Query(Row):
    k: StrictInt = 10


def create_app(
    matrix: NDArray[np.generic], limits: Limits = LIMITS, devices: Any = None, max_batch: int = 64
) -> FastAPI:
    app = make_app(
        "aiocl search",
        lambda rt: open_index(rt, matrix, max_batch=max_batch, max_waiting=limits.max_requests),
        limits,
        devices,
    )

    @app.exception_handler(BadInput)
    async def bad_input(request: Request, error: BadInput) -> Response:
        return refusal(422, str(error))

    # FastAPI's own handler echoes the input, and so fails on a NaN.
    @app.exception_handler(RequestValidationError)
    async def bad_request(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if isinstance(error.body, bytes):
            return refusal(415, "Send the body as JSON, with Content-Type: application/json.")
        return refusal(422, f"{'.'.join(map(str, first['loc']))}: {first['msg']}.")

    @app.get("/")
    async def shape() -> dict[str, int]:
        return {"rows": app.state.service.rows, "dims": app.state.service.dims}

    @app.post("/search")
    async def search(query: Query) -> dict[str, list[Any]]:
        found = await app.state.service.search(query.vector, query.k)
        return {"rows": found.rows.tolist(), "distances": found.distances.tolist()}

    @app.put("/rows/{row}", status_code=204)
    async def update(row: int, new: Row) -> None:
        await app.state.service.update(row, new.vector)

    @app.put("/rows", status_code=204)
    async def update_many(new: Rows) -> None:
        await app.state.service.update_many(new.first, new.vectors)

    return app
