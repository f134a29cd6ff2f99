"""NVIDIA's compiler, imitated in a thin wrapper round the real one."""

import re

import pytest

import aiocl
from aiocl._driver import compiler

pytestmark = pytest.mark.anyio


async def test_a_log_that_ignores_line_marks_still_names_the_users_line(rt, monkeypatch, tmp_path):
    real = compiler._Program

    def without_marks(context, source, *binaries):
        if not binaries:
            source = '#line 1 "<kernel>"\n' + re.sub(r"(?m)^#line .*", "", source)
        return real(context, source, *binaries)

    monkeypatch.setattr(compiler, "_Program", without_marks)
    (tmp_path / "a.h").write_text("\n\nconstant int a = in_header;\n")
    (tmp_path / "k.cl").write_text('#include "a.h"\nconstant int b = in_file;\n')
    with pytest.raises(aiocl.BuildError) as caught:
        await rt.build(tmp_path / "k.cl", defines={"N": 1}, devices=rt.devices[-1])
    assert re.search(r"a\.h:3:.*in_header", caught.value.log)
    assert re.search(r"k\.cl:2:.*in_file", caught.value.log)


async def test_a_kernel_without_parameters_runs_where_the_compiler_chokes_on_it(rt, monkeypatch):
    real = compiler._Program

    def choking(context, source, *binaries):
        if not binaries and "idle(void)" in source:
            source += "#error ptxas fatal"
        return real(context, source, *binaries)

    monkeypatch.setattr(compiler, "_Program", choking)
    program = await rt.build("kernel void idle(void) {}")
    for device in rt.devices:
        await program.idle(device, (1,), None)
    assert [device.kernels for device in rt.stats().devices] == [1, 1]
