"""What mypy makes of a user's program."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

PROGRAM = """
from concurrent.futures import Future
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import aiocl

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]


async def main(rt: aiocl.Runtime, bare: aiocl.Buffer, host: Ints, n: np.int64) -> None:
    device, x, y = rt.devices[0], rt.zeros((n, 2), np.float32), rt.array(host)
    assert_type(x[n, :n].reshape(n), aiocl.Buffer[np.float32])
    assert_type(x.view(np.int32).dtype, np.dtype[np.int32])
    assert_type(rt.empty_like(y), aiocl.Buffer[np.int32])
    assert_type(rt.zeros_like(y, np.dtype(np.float32)), aiocl.Buffer[np.float32])
    assert_type(rt.empty(n, "float32"), aiocl.Buffer[Any])
    assert_type(await rt.pinned(n, np.float32), Floats)
    assert_type(await x.read(), Floats)
    assert_type(await bare.read(), NDArray[Any])

    assert_type(await x.T[::2, None, ...], Floats)
    assert_type((x > 0, -x.max(0)), tuple[aiocl.Buffer[np.bool_], aiocl.Buffer[np.float32]])
    assert_type((2 * x + host).astype(np.int32).get(), Ints)
    assert_type(rt.array([1], np.int32).argmax(), aiocl.Buffer[np.intp])
    assert_type(x.read().result(), Floats)
    assert_type(await aiocl.gather(x, y), tuple[Floats, Ints])
    x += 1
    x[:, 0] = y.sum()
    x[...] = np.where(x > 0, np.sqrt(x), 0)

    a, b, nothing = await aiocl.gather(x.read(), y.read(), device.fill(x, 0))
    assert_type((a, b, nothing), tuple[Floats, Ints, None])
    reads = [x.read() for _ in range(3)]
    assert_type(await aiocl.gather(*reads), list[Floats])
    assert_type(await aiocl.gather(*reads, return_exceptions=True), list[Floats | BaseException])

    kernel, total = (await rt.build("")).add, await rt.reduction(np.float32, "0", "a + b")
    assert_type(await total(rt.auto, x), np.float32)
    with rt.record() as step:
        kernel(device, n, (np.int32(1),), aiocl.Out(x), n, global_offset=np.array([0]))
        kernel.split(n, x=aiocl.Rows(n))(rt.devices, (n, 2), None, x)
        total(device, x, out=x[0, 0])
    await step.replay(n)

    total(device, x, out=y)  # type: ignore[arg-type]
    rt.zeros(2.5, np.float32)  # type: ignore[call-overload]


def script() -> None:
    with aiocl.Runtime() as rt, rt.scope():
        x = rt.empty(4, np.int32)
        assert_type(rt.wait(x.read()), Ints)
        assert_type(rt.submit(rt.build("")), Future[aiocl.Program])
"""


def test_a_users_program_passes_strict_checking(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--strict", "--follow-imports=silent", "--cache-dir", ROOT / ".mypy_cache" / "user"]
    child = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "program.py"],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout + child.stderr
