"""Building programs from text and from files as editors save them."""

import os
import pickle
from pathlib import Path

import anyio
import numpy as np
import pytest

import aiocl
from tests.core.building import ANSWER, answer, save
from tests.support import SOURCE, two_devices

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rt(anyio_backend):
    async with aiocl.Runtime(two_devices()[:1]) as runtime:
        yield runtime


async def test_a_program_shows_its_kernels_and_nothing_else(rt, program):
    names = {"add", "set", "mix_in", "assign", "spin"}
    assert {name for name in dir(program) if not name.startswith("_")} == set(program) == names
    assert program["add"] is program.add
    assert 1 <= program.add.work_group_size(rt.devices[0]) <= rt.devices[0].cl.max_work_group_size
    assert repr(program.mix_in) == "<Kernel mix_in(global const int *x, global int *y)>"
    with pytest.raises(AttributeError, match="'sub'.*add"):
        _ = program.sub
    with pytest.raises(KeyError, match="'sub'.*add"):
        program["sub"]


async def test_equal_builds_are_shared(rt):
    programs = []

    async def build():
        programs.append(await rt.build(SOURCE))

    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(build)
    assert all(program is programs[0] for program in [*programs, await rt.build(SOURCE)])
    assert await rt.build(SOURCE, defines={"A": 1}) is not programs[0]
    assert await rt.build(SOURCE, options="-cl-mad-enable") is not programs[0]


async def test_a_build_may_be_for_some_devices_only():
    async with aiocl.Runtime(two_devices()) as rt:
        a, b = rt.devices
        program, x = await rt.build(SOURCE, devices=[b]), rt.zeros(1, "int32")
        await program.add(b, (1,), None, x, 1)
        with pytest.raises(ValueError, match="not built for"):
            program.add(a, (1,), None, x, 1)


@pytest.mark.parametrize(
    "how",
    [
        {"defines": {"VALUE": 7}},
        {"defines": {"VALUE": "3 + 4"}},
        {"defines": {"SUM(a, b)": "a + b", "ON": True, "VALUE": "SUM(6, ON)"}},
        {"defines": {"HALF": np.float32(3.5), "VALUE": "HALF * 2"}},
        {"options": "-DVALUE=7"},
        {"options": "-cl-mad-enable -D 'VALUE=3 + 4'"},
        {"options": ["-D", "VALUE=7"]},
        {"options": ["-DVALUE=8 - 1"]},
        {"options": ["-D SIX=6 -D ONE", "-DVALUE=SIX+ONE"]},
        {"options": ["-cl-mad-enable -DVALUE=7"]},
        {"options": ["-DVALUE=7 -w"]},
    ],
    ids=str,
)
async def test_macros_may_be_given_in_many_ways(rt, how):
    assert await answer(rt, ANSWER, **how) == 7


@pytest.mark.parametrize(
    ("encoding", "newline", "mark"),
    [
        ("utf-8", "\n", "\ufeff"),
        ("utf-8", "\r\n", ""),
        ("utf-8", "\r", ""),
        ("utf-16-le", "\r\n", "\ufeff"),
        ("utf-16-be", "\n", "\ufeff"),
        ("cp1252", "\r\n", ""),
    ],
)
async def test_files_build_as_editors_save_them(rt, tmp_path, encoding, newline, mark):
    folder = tmp_path / "mes noyaux (été)"
    header = f"{mark}// Größe: 5 µm …\n#define VALUE \\\n 7 /* “é” */"
    name = "en tete.h" if encoding == "cp1252" else "en tête.h"  # A name is its bytes too.
    save(folder / name, header, encoding, newline)
    text = f'{mark}/* café\n */\n#include "{name}"\n{ANSWER}'
    assert await answer(rt, save(folder / "é.cl", text, encoding, newline)) == 7
    with pytest.raises(aiocl.BuildError, match=r"é\.cl:5:"):
        await rt.build(save(folder / "é.cl", text + "int mistake = ;", encoding, newline))


@pytest.mark.parametrize("where", ["main", "header", "copied header"])
@pytest.mark.parametrize(
    "string", [b"\xe9A", b"\x81\x8d\xa0", "é\xa0\ufeff".encode(), "日本".encode("euc-jp")]
)
async def test_a_string_has_the_bytes_of_its_file(rt, tmp_path, where, string):
    table = b'constant uchar T[] = "' + string + b'";\n'
    (tmp_path / "t.h").write_bytes(table + (b"\r" if where == "copied header" else b""))
    kernel = b"kernel void k(global uchar *o) { for (int i = 0; i < sizeof T; i++) o[i] = T[i]; }"
    (tmp_path / "k.cl").write_bytes((table if where == "main" else b'#include "t.h"\n') + kernel)
    out = rt.zeros(16, "uint8")
    (await rt.build(tmp_path / "k.cl", devices=rt.devices[0])).k(rt.devices[0], 1, 1, out)
    assert (await out.read()).tobytes() == string.ljust(16, b"\0")


async def test_text_that_has_no_bytes_is_refused(rt, tmp_path):
    (tmp_path / "k.cl").write_bytes(ANSWER.encode("utf-16")[:-1])
    with pytest.raises(aiocl.BuildError, match="byte-order mark, but is damaged"):
        await rt.build(tmp_path / "k.cl")
    with pytest.raises(aiocl.BuildError, match="half of a character"):
        await rt.build('constant char T[] = "\ud800";')


async def test_no_break_spaces_from_a_web_page_count_as_spaces(rt):
    assert await answer(rt, ("#define VALUE 7\n" + ANSWER).replace(" ", "\xa0")) == 7


async def test_headers_are_found_as_a_c_compiler_finds_them(rt, tmp_path):
    library = tmp_path / "my lib"
    save(library / "outer.h", '#pragma once\n#include "sub/inner.h"\nint f(void) { return N; }\n')
    save(
        library / "sub/inner.h", '#ifndef I\n#define I\n#include "../outer.h"\n#define N 7\n#endif'
    )
    save(tmp_path / "decoy/sub/inner.h", "#error the wrong one\n")
    source = (
        '#include <outer.h>\n#define AGAIN "outer.h"\n#include AGAIN\n// #include "missing.h"\n'
        f'#if 0\n#include "missing.h"\n#endif\n#define VALUE f()\n{ANSWER}'
    )
    assert await answer(rt, source, include_dirs=[tmp_path / "decoy", library]) == 7
    assert await answer(rt, source, include_dirs=str(library)) == 7
    assert await answer(rt, source, options=["-I", str(library)]) == 7
    assert await answer(rt, source, options=f'-I "{library}"') == 7


async def test_a_header_named_by_a_conditional_macro_is_the_right_one(rt, tmp_path):
    folder = tmp_path / "with space"
    save(folder / "six.h", "#define VALUE 6\n")
    save(folder / "seven.h", "\ufeff#define VALUE 7\n")
    choice = '#ifdef SIX\n#define H "six.h"\n#else\n#define H "seven.h"\n#endif\n#include H\n'
    path = save(folder / "main.cl", choice + ANSWER)
    assert await answer(rt, path) == 7
    assert await answer(rt, path, defines={"SIX": 1}) == 6


async def test_an_edited_header_is_noticed(rt, tmp_path):
    path = save(tmp_path / "main.cl", '#include "outer.h"\n' + ANSWER)
    save(tmp_path / "outer.h", '#include "inner.h"\n')
    for value in (1, 2):
        save(tmp_path / "inner.h", f"#define VALUE {value}\n")
        assert await answer(rt, path) == value
    assert await rt.build(path) is await rt.build(path)


async def test_the_log_has_the_users_files_and_lines(rt, tmp_path):
    save(tmp_path / "good.h", "\n" * 20)
    save(tmp_path / "bad.h", "/* one\n two */\nconstant int a = in_header;\n")
    path = save(
        tmp_path / "main.cl",
        '#if 0\n#include "good.h"\n#endif\n#include "bad.h"\n/*\n*/\nconstant int b = in_main;\n',
    )
    with pytest.raises(aiocl.BuildError) as caught:
        await rt.build(path, defines={"A": 1, "B": 2})
    log = caught.value.log
    assert f"{(tmp_path / 'bad.h').as_posix()}:3:" in log.replace(os.sep, "/")
    assert f"{path.as_posix()}:7:" in log.replace(os.sep, "/")
    assert log in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).log == log


async def test_a_failed_build_leaves_the_runtime_usable(rt):
    for _ in range(2):
        with pytest.raises(aiocl.BuildError, match=r":2:.*VALUE"):
            await rt.build("\n" + ANSWER)
    with pytest.raises(aiocl.BuildError, match="missing.h"):
        await rt.build('#include "missing.h"\n')
    with pytest.raises(aiocl.BuildError, match="(?i)option|no-such-thing"):
        await rt.build(SOURCE, options="--no-such-thing")
    assert await answer(rt, ANSWER, defines={"VALUE": 7}) == 7


async def test_a_source_with_no_kernel_gives_an_empty_program(rt):
    for source in ("", "int f(void) { return 1; }"):
        assert list(await rt.build(source)) == []


async def test_pyopencls_own_headers_are_found(rt):
    source = "#include <pyopencl-complex.h>\n#define VALUE cfloat_new(7, 1).real\n" + ANSWER
    assert await answer(rt, source) == 7


async def test_bad_arguments_name_their_cause(rt, tmp_path):
    (tmp_path / "binary.cl").write_bytes(bytes(range(256)))
    for kind, message, source, how in [
        (ValueError, r"pass Path\('blur.cl'\)", "blur.cl", {}),
        (TypeError, "source", b"kernel", {}),
        (FileNotFoundError, "absent.cl", Path("absent.cl"), {}),
        (aiocl.BuildError, "binary.cl.*binary", tmp_path / "binary.cl", {}),
        (TypeError, "options", SOURCE, {"options": [1]}),
        (ValueError, "-I", SOURCE, {"options": "-I"}),
        (ValueError, "options", SOURCE, {"options": '-D "A'}),
        (TypeError, "defines", SOURCE, {"defines": ["A"]}),
        (ValueError, "macro name", SOURCE, {"defines": {"A B": 1}}),
        (ValueError, "one line", SOURCE, {"defines": {"A": "1\n2"}}),
        (TypeError, "include_dirs", SOURCE, {"include_dirs": [1]}),
        (TypeError, "devices", SOURCE, {"devices": ["gpu"]}),
        (ValueError, "devices", SOURCE, {"devices": []}),
    ]:
        with pytest.raises(kind, match=message):
            await rt.build(source, **how)
