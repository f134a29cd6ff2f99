"""Helpers for the tests of builds."""

ANSWER = "kernel void answer(global int *x) { *x = VALUE; }\n"


async def answer(rt, source, **how):
    program, x = await rt.build(source, **how), rt.empty((), "int32")
    program.answer(rt.devices[0], (1,), (1,), x)
    return await x.read()


def save(path, text, encoding="utf-8", newline="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    return path
