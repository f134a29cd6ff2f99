"""Includes and options mean what they mean to the bare driver."""

import os
import random
import re
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import aiocl
from aiocl._build import options
from aiocl._build.headers import Inputs
from aiocl._build.scan import Source
from tests.core.building import ANSWER, answer, save
from tests.support import ints, link, two_devices

pytestmark = pytest.mark.anyio

posix_names = pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such a name")

QUOTE = "#define QUOTE_(x) #x\n#define QUOTE(x) QUOTE_(x)\n"


@pytest.fixture
async def rt(anyio_backend):
    async with aiocl.Runtime(two_devices()[:1]) as runtime:
        yield runtime


def bare_answer(device, source, flags):
    context = cl.Context([device.cl])
    queue, out = cl.CommandQueue(context, device.cl), np.zeros(1, "int32")
    memory = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
    program = cl.Program(context, source).build(flags, cache_dir=False)
    program.answer(queue, (1,), (1,), memory)
    cl.enqueue_copy(queue, out, memory)
    return out[0]


def generated_tree(rng, spelled):
    """Headers that each stir a number whenever they are included, by their paths."""
    paths = [f"{rng.choice(['a', 'b', 'a/sub'])}/h{n % 5}.h" for n in range(9)]
    paths = sorted(set(paths))

    def include(path):
        target = rng.choice(paths)
        name = rng.choice([target.split("/", 1)[1], os.path.relpath(target, Path(path).parent)])
        from_folders = name == target.split("/", 1)[1]
        forms = [
            f'#include "{name}"',
            f'/* first */ # /* then */ include \\\n "{name}" // and last',
            f'#undef H\n#define H "{name}"\n#include H',
            f'#if __has_include("{name}") && !__has_include("absent.h")\n#include "{name}"\n#endif',
            f'#if 0\n#include "absent.h"\n#endif\n// #include "{name}"',
            *([f"#include <{name}>"] if from_folders else []),
            *([f"#include QUOTE({name})"] if spelled else []),
        ]
        return rng.choice(forms) + "\n"

    files = {}
    for n, path in enumerate(paths):
        body = f"v = v * 31 + {n};\n" + "".join(include(path) for _ in range(rng.randrange(4)))
        files[path] = rng.choice(
            [
                f"#pragma once\n{body}",
                f"#ifdef NEVER\n#pragma once\n#endif\nv += {n};\n",
                f"#ifndef G{n}\n#define G{n}\n{body}#endif\n",
                f"#ifndef G{n}\n#define G{n}\n{body}#else\nv ^= {n};\n#endif\n",
            ]
        )
    body = "".join(f'#include "{rng.choice(paths).split("/", 1)[1]}"\n' for _ in range(5))
    return files, f"{QUOTE}kernel void answer(global int *x) {{\nuint v = 1;\n{body}*x = v; }}\n"


@pytest.mark.parametrize("seed", range(10))
async def test_generated_include_trees_give_the_bare_drivers_result(rt, tmp_path, seed):
    """Odd seeds save aiocl's files as UTF-16, so that the compiler gets copies."""
    files, source = generated_tree(random.Random(seed), spelled=seed % 2 == 0)
    bare, ours = tmp_path / "bare", tmp_path / "with space"
    for path, text in files.items():
        save(bare / path, text)
        save(ours / path, text, "utf-16" if seed % 2 else "utf-8", "\r\n")
    flags = ["-I", (bare / "a").as_posix(), "-I", (bare / "b").as_posix()]
    # The name makes the text new to a cache that does not look at headers.
    expected = bare_answer(rt.devices[0], f"// {bare}\n{source}", flags)
    assert await answer(rt, source, include_dirs=[ours / "a", ours / "b"]) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "naming",
    [
        '#include "sub/v.h"',
        '#include "sub\\v.h"',
        "#include <sub/v.h>",
        '#include "{folder}/sub/v.h"',
        '#define H "sub\\v.h"\n#define I "sub/v.h"\n#include H',
        "#define H <sub/v.h>\n#include H",
        '#define H "{folder}/sub/v.h"\n#include H',
        '#warning see sub/*.h\n#include "sub/v.h"',
        '#inc\\\nlude "sub/v.h"',
        "#define NAME v\n#include QUOTE(sub/NAME.h)",
    ],
)
async def test_an_edited_header_is_noticed_however_it_is_named(rt, tmp_path, naming, encoding):
    folder = tmp_path / "my kernels"
    path = save(folder / "k.cl", f"{QUOTE}{naming.format(folder=folder)}\n{ANSWER}", encoding)
    for value in (1, 2):
        save(folder / "sub/v.h", f"#define VALUE {value}\n")
        assert await answer(rt, path) == value


async def test_a_link_to_a_header_is_that_header_and_include_next_goes_on(rt, tmp_path):
    save(tmp_path / "a/v.h", "#pragma once\n#include_next <v.h>\nconstant int more = 1;\n")
    save(tmp_path / "b/v.h", "#define VALUE 6 + more\n")
    save(tmp_path / "c/once.h", "#pragma once\nconstant int unique = 0;\n")
    link(tmp_path / "a/link.h", tmp_path / "c/once.h")
    source = f'#include <v.h>\n#include "link.h"\n#include "../c/once.h"\n{ANSWER}'
    assert await answer(rt, source, include_dirs=[tmp_path / "a", tmp_path / "b"]) == 7


async def test_the_working_directory_does_not_shadow_a_folder(rt, tmp_path, monkeypatch):
    save(tmp_path / "v.h", "#define VALUE 1\n")
    save(tmp_path / "lib/v.h", "#define VALUE 2\n")
    monkeypatch.chdir(tmp_path)
    quoted, angled = f'#include "v.h"\n{ANSWER}', f"#include <v.h>\n{ANSWER}"
    assert await answer(rt, save(tmp_path / "src/k.cl", quoted), include_dirs="lib") == 2
    assert await answer(rt, quoted, include_dirs="lib") == 1
    with pytest.raises(aiocl.BuildError, match="both in lib and in the working directory"):
        await rt.build(angled, include_dirs="lib")
    save(tmp_path / "v.h", "#define VALUE 2\n")
    assert await answer(rt, angled, include_dirs="lib") == 2


async def test_a_macro_may_give_the_full_path_of_a_header_that_needs_cleaning(rt, tmp_path):
    header = save(tmp_path / "v.h", "#define VALUE 7\n", "utf-16")
    assert await answer(rt, f"#include H\n{ANSWER}", defines={"H": f'"{header}"'}) == 7


@posix_names
def test_an_awkward_folder_gives_the_same_options_each_time_for_the_drivers_cache(tmp_path):
    folder = save(tmp_path / "my caf\udce9" / "v.h", "").parent
    source = Source('#include "v.h"', [folder], {})
    with Inputs(source) as first, Inputs(source) as second:
        assert first.flags == second.flags
        assert re.fullmatch(r"[!-~]+", first.flags[1])


async def test_what_only_comments_hold_does_not_fail_a_build(rt):
    source = f"#pragma once\n/* caf\udce9 /* */\n#define VALUE 7\n{ANSWER}"
    assert await answer(rt, source, options="-Werror") == 7


@posix_names
async def test_a_file_whose_name_no_include_can_spell_builds(rt, tmp_path):
    save(tmp_path / 'a "b"\n' / "v.h", "#define VALUE 7\n")
    assert await answer(rt, save(tmp_path / 'a "b"\n' / "k??.cl", f'#include "v.h"\n{ANSWER}')) == 7


async def test_a_program_keeps_its_meaning_when_its_headers_change(like_a_gpu, rt, tmp_path):
    """The first view has it compiled again, with entry points."""
    save(tmp_path / "v.h", "#define VALUE 7\n")
    program = await rt.build(save(tmp_path / "k.cl", f'#include "v.h"\n{ANSWER}'))
    save(tmp_path / "v.h", "#define VALUE 8\n")
    x = rt.array(ints(64).reshape(2, 32))
    program.answer(rt.devices[0], 1, 1, x[1])
    assert (await x.read())[1, 0] == 7
    assert rt.stats().view_copies == 0


async def test_a_source_past_a_limit_is_refused_before_the_compiler_sees_it(rt, tmp_path):
    save(tmp_path / "loop.h", '#include "loop.h"\n')
    for n in range(40):
        save(tmp_path / f"twice{n}.h", f'#include "twice{n + 1}.h"\n' * 2)
    for n in range(210):
        save(tmp_path / f"deep{n}.h", f'#pragma once\n#include "deep{n + 1}.h"\n')
    with (tmp_path / "large.h").open("wb") as file:
        file.truncate(1 << (27 if os.name == "nt" else 40))  # Windows would write it all.
    for source, words in [
        ('#include "loop.h"', "more than 200 deep"),
        ('#include "deep0.h"', "more than 200 deep"),
        ('#include "twice0.h"', "larger than 64 MiB"),
        ('#include "large.h"', "larger than 64 MiB"),
        (tmp_path / "large.h", "larger than 64 MiB"),
        (";" * ((1 << 26) + 1), "larger than 64 MiB"),
    ]:
        with pytest.raises(aiocl.BuildError, match=words):
            await rt.build(source, include_dirs=tmp_path)


async def test_quotes_in_a_macro_are_the_drivers_unless_they_are_escaped(rt, tmp_path):
    save(tmp_path / "v.h", "#define VALUE 7\n")
    assert await answer(rt, ANSWER, options=["-D", 'VALUE="(3 + 4)"']) == 7
    source = f"#include H\n{ANSWER}"
    assert await answer(rt, source, options=[r"-DH=\"v.h\""], include_dirs=tmp_path) == 7
    with pytest.raises(aiocl.BuildError):
        await rt.build(source, options=['-DH="v.h"'], include_dirs=tmp_path)


@pytest.mark.parametrize(
    ("given", "flags", "folders", "macros"),
    [
        (None, [], [], {}),
        ([b"-w", "-I", '"a b"', '-I"c d"', "-I e f"], ["-w"], ["a b", "c d", "e f"], {}),
        ("-D A='\"1 + 2\"' -cl-std=CL1.2", ["-cl-std=CL1.2"], [], {"A": "1 + 2"}),
        (["-DA='a' -nv-verbose", '"-DB=b c"'], ["-nv-verbose"], [], {"A": "'a'", "B": "b c"}),
        (["-D 'A=1 -w' -x clc++"], ["-x", "clc++"], [], {"A": "1 -w"}),
        (["-D", "A=x -y", "-DB", "-DC=", "-UB"], ["-UB"], [], {"A": "x -y", "C": ""}),
        (["-DA=1\n-DB=2"], [], [], {"A": "1", "B": "2"}),
    ],
)
def test_options_are_split_as_a_driver_splits_them(given, flags, folders, macros):
    parsed = options.parse(given)
    assert (parsed.flags, list(map(str, parsed.folders)), parsed.macros) == (flags, folders, macros)


def test_on_windows_backslashes_stay_and_quotes_go(monkeypatch):
    monkeypatch.setattr(options, "_WINDOWS", True)
    parsed = options.parse(r'-I C:\new\kernels -I "C:\my kernels" -D "A=1 + 2"')
    assert list(map(str, parsed.folders)) == [r"C:\new\kernels", r"C:\my kernels"]
    assert parsed.macros == {"A": "1 + 2"}


async def test_pyopencls_forced_options_count(rt, monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-DVALUE=7")
    assert await answer(rt, ANSWER) == 7
