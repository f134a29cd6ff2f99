"""Write docs/api.md from the docstrings, as Markdown that reads well in a checkout too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parent.parent
SECTIONS = {
    "The runtime": "Runtime find_devices Device Auto Stats DeviceStats",
    "Data": "Buffer Image In Out InOut Sampler",
    "Programs": "Program Kernel Rows SplitKernel SlicedKernel ElementwiseKernel ReductionKernel",
    "Waiting": "Op Profile Recording gather as_completed wrap",
    "Services and traces": "Batcher Trace TraceSummary",
    "Dask": "dask.map dask.imap dask.map_blocks dask.share dask.Shared dask.RuntimePlugin",
    "Errors": "Error NoDeviceError BuildError DeviceError OutOfMemoryError DeviceLostError "
    "AccessError WithdrawnError OverloadedError ClosedError WrongLoopError PerformanceWarning",
}
MADE_BY_USERS = {"Runtime", "In", "Out", "InOut", "Sampler", "Rows", "Batcher", "RuntimePlugin"}
HEAD = """# API

<!-- `python make.py docs` writes this page from the docstrings. -->

Everything public is in `aiocl` and `aiocl.dask`. A class that is shown without a constructor comes
from the runtime. `aiocl.LocalMemory` is `pyopencl.LocalMemory`, and [Arrays](arrays.md) lists a
Buffer's operators.

In the signatures, `Devices` is one or more of `rt.devices` or a selector such as `"gpu"`, a `Job`
is an `async def fn(device, item)`, `WaitFor` is one or more Ops or pyopencl events, a `Span` is a
`slice`, and `Lengths` is one number, one for each axis, or a dict by axis.
"""
WIDTH = 92
_Kind = griffe.ParameterKind


def signature(name: str, function: Any) -> str:
    parts, before = [], None
    for parameter in function.parameters:
        if parameter.name == "self":
            continue
        if parameter.kind is _Kind.keyword_only and before not in (
            parameter.kind,
            _Kind.var_positional,
        ):
            parts.append("*")
        stars = {_Kind.var_positional: "*", _Kind.var_keyword: "**"}.get(parameter.kind, "")
        text = (
            stars + parameter.name + (f": {parameter.annotation}" if parameter.annotation else "")
        )
        parts.append(text + (f" = {parameter.default}" if parameter.default and not stars else ""))
        before = parameter.kind
    head = "await " * ("async" in function.labels) + name
    result = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    if len(line := f"{head}({', '.join(parts)}){result}") > WIDTH:
        line = f"{head}(\n{''.join(f'    {part},' + chr(10) for part in parts)}){result}"
    return "```py\n" + re.sub(r"\b(?:checks|api|stats)\.", "", line) + "\n```"


def prose(thing: Any) -> Iterator[str]:
    for section in thing.docstring.parse("google", warnings=False) if thing.docstring else ():
        if isinstance(section.value, str):
            yield section.value
            continue
        lead = "- Raises" if section.kind.value == "raises" else "-"
        names = (getattr(item, "name", "") or item.annotation for item in section.value)
        texts = (" ".join(item.description.split()) for item in section.value)
        yield "\n".join(f"{lead} `{name}`: {text}" for name, text in zip(names, texts, strict=True))


def members_of(owner: Any) -> Iterator[str]:
    members = {**owner.members, **owner.inherited_members}
    for name, member in members.items():
        if member.docstring and (name[0] != "_" or name in ("__call__", "__getitem__")):
            title = {"__call__": "(...)", "__getitem__": "[...]"}.get(name, f".{name}")
            yield f"#### `{owner.name}{title}`"
            if member.is_function and name != "__getitem__":
                yield signature(owner.name.lower() if name == "__call__" else name, member)
            elif member.is_attribute and member.annotation:
                yield f"```py\n{name}: {member.annotation}\n```"
            yield from prose(member)


def page() -> Iterator[str]:
    package = griffe.load("aiocl", search_paths=[ROOT])
    listed = {name for names in SECTIONS.values() for name in names.split()}
    exported = {*map(str, package.exports), *(f"dask.{name}" for name in package["dask"].exports)}
    if missing := exported - listed - {"LocalMemory"}:
        raise SystemExit(f"Add {sorted(missing)} to SECTIONS in tools/reference.py.")
    yield HEAD.strip()
    for title, names in SECTIONS.items():
        links = (f"[{name}](#aiocl{name.replace('.', '').lower()})" for name in names.split())
        yield f"**{title}:** {', '.join(links)}"
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names.split():
            thing = package[name]
            yield f"### `aiocl.{name}`"
            if thing.is_function:
                yield signature(name, thing)
            elif thing.name in MADE_BY_USERS:
                yield signature(name, thing.all_members["__init__"])
            elif title == "Errors":
                yield f"A kind of {' and '.join(f'`{base}`' for base in thing.bases)}."
            yield from prose(thing)
            if thing.is_class and thing.name != "RuntimePlugin":  # Only Dask calls its methods.
                yield from members_of(thing)


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text("\n\n".join(page()) + "\n", "utf-8", newline="\n")
