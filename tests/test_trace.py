"""`rt.trace()`: what it records, and the files that it writes."""

import itertools
import json
import re
import subprocess
import sys
import time
from xml.etree import ElementTree

import numpy as np
import pytest

import aiocl
from tests.support import ROOT, SOURCE, WIDE_LOAD, ints, spins_for, stages, two_devices

anyio_test = pytest.mark.anyio
SLACK = 1000  # Microseconds by which two devices' clocks may be misaligned.


@pytest.fixture
def events(tmp_path):
    def load(trace, phase="X"):
        trace.save(tmp_path / "trace.json")
        saved = json.loads((tmp_path / "trace.json").read_text(encoding="utf-8"))
        found = [event for event in saved["traceEvents"] if event["ph"] == phase]
        return sorted(found, key=lambda event: event.get("ts", 0))

    return load


def end(event):
    return event["ts"] + event["dur"]


def texts(svg, tag="text"):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(f".//{{*}}{tag}")]


async def there_and_back(rt, program):
    a, b = rt.devices
    x = rt.empty(1024, "int32")
    a.write(x, ints(1024))
    program.add(a, x.shape, None, x, 1)
    program.mix_in(b, x.shape, None, x, x)
    np.testing.assert_array_equal(await x.read(), ints(1024, 1) * 4)


@anyio_test
async def test_each_step_is_in_its_lane_on_one_clock(rt, program, events):
    before = time.perf_counter()
    with rt.trace() as trace:
        await there_and_back(rt, program)
    elapsed = 1e6 * (time.perf_counter() - before)

    lanes = {(m["pid"], m.get("tid")): m["args"]["name"] for m in events(trace, "M")}
    spans = {event["name"]: event for event in events(trace)}
    first, second = (f"{device.index}: {device.name}" for device in rt.devices)
    expected = {
        "write": (first, "upload"),
        "add": (first, "compute"),
        "migration": (second, "upload"),
        "mix_in": (second, "compute"),
        "read": (second, "download"),
    }
    assert {
        name: (lanes[span["pid"], None], lanes[span["pid"], span["tid"]])
        for name, span in spans.items()
    } == expected
    assert spans["migration"]["args"] == {"bytes": 4096, "from": first, "cause": "mix_in"}
    assert spans["write"]["ts"] >= 0 and end(spans["read"]) <= elapsed + SLACK
    for earlier, later in itertools.pairwise(spans[name] for name in expected):
        assert end(earlier) <= later["ts"] + SLACK


@anyio_test
async def test_a_summary_has_each_kind_of_work_and_keeps_names_as_text(rt, program, events):
    add = await rt.elementwise("int *x", "x[i] += 1", name="<b>&")
    a, x = rt.devices[0], rt.empty(1024, "int32")
    with rt.trace() as trace:
        assert "0%" in str(trace.summary()) and not trace.summary().rows
        a.write(x, ints(1024))
        for _ in range(3):
            await add(a, x)
    summary, spans = trace.summary(), events(trace)
    rows = {row.name: row for row in summary.rows}
    assert {name: (row.kind, row.count) for name, row in rows.items()} == {
        "write": ("write", 1),
        "<b>&": ("kernel", 3),
    }
    times = sorted(span["dur"] * 1e-6 for span in spans if span["name"] == "<b>&")
    assert (rows["<b>&"].total, rows["<b>&"].median) == pytest.approx(
        (sum(times), times[1]), abs=1e-8
    )
    busy, idle = summary.busy.values()
    assert sum(times) <= busy * summary.seconds + 1e-8 and busy <= 1 and idle == 0
    assert re.search(r"(?m)^0: .* <b>& +kernel +3 +[\d.,]+ +[\d.,]+$", str(summary))
    assert "<b>&" in texts(f"<p>{summary._repr_html_()}</p>", "td")


@anyio_test
async def test_arrows_follow_the_data(either_driver, rt, program, events):
    with rt.trace() as trace:
        await there_and_back(rt, program)

    def under(point):
        return next(
            span["name"]
            for span in events(trace)
            if span["tid"] == point["tid"] and span["ts"] <= point["ts"] <= end(span)
        )

    starts = {point["id"]: under(point) for point in events(trace, "s")}
    arrows = {(starts[point["id"]], under(point)) for point in events(trace, "f")}
    moves = ["migration"] * (2 if stages(rt.devices[0]) else 1)  # From a GPU: down, and then up.
    assert arrows == set(itertools.pairwise(["write", "add", *moves, "mix_in", "read"]))
    lines = ElementTree.fromstring(trace._repr_svg_()).findall(".//{*}line[@marker-end]")
    assert len(lines) == len(arrows)


@anyio_test
async def test_even_a_brief_migration_is_labelled_with_its_size_and_cause(rt, program):
    spins = await spins_for(program, rt.devices[0], 0.05)
    with rt.trace() as trace:
        await program.spin(rt.devices[0], 1, None, rt.zeros(1, "int32"), spins)
        await there_and_back(rt, program)
    assert "migration 4 KiB for mix_in" in texts(trace._repr_svg_())


@anyio_test
async def test_a_first_upload_is_not_shown_as_a_migration(rt, program, events):
    with rt.trace() as trace:
        await program.add(rt.devices[0], 4, None, rt.array(ints(4)), 1)
    assert [event["cat"] for event in events(trace)] == ["write", "kernel"]


@pytest.mark.asyncio
async def test_a_launch_with_copies_round_it_spans_its_kernel(events):
    async with aiocl.Runtime(two_devices()[:1], profile=True) as rt:
        (device,), program = rt.devices, await rt.build(SOURCE + WIDE_LOAD)
        spins, x = await spins_for(program, device, 0.05), rt.zeros(8, "int32")
        await device.prefetch(x)
        with rt.trace() as trace:
            await program.spin(device, 1, None, x[1:], spins)
        assert rt.stats().view_copies == 1
    assert events(trace)[0]["dur"] > 500  # A copy of 28 bytes alone takes microseconds.


@anyio_test
async def test_kernels_of_one_device_never_overlap(rt, program, events):
    x = rt.zeros(64, "int32")
    await rt.devices[0].prefetch(x)
    with rt.trace() as trace:
        for _ in range(200):
            program.add(rt.devices[0], 64, None, x, 1)
        await rt.finish()
    assert len(events(trace)) == 200
    assert len({event["tid"] for event in events(trace)}) == 1


@anyio_test
async def test_tracing_may_start_and_stop_in_the_middle_of_work(rt, program):
    x, traces = rt.zeros(64, "int32"), []

    def launch():
        for _ in range(30):
            program.mix_in(rt.devices[0], 64, None, x, x)
            program.set(rt.devices[0], 32, None, x, 1)

    for _ in range(3):
        launch()
        with rt.trace() as outer, rt.trace() as inner:
            launch()
            await x.read()
            launch()
        traces += [(outer, len(outer)), (inner, len(inner))]
    assert (await x.read()).tolist() == [1] * 32 + [0] * 32
    assert all(61 <= len(trace) == length <= 121 for trace, length in traces)


@anyio_test
async def test_when_it_is_off_the_queues_do_not_profile(rt, program):
    def profiles(op):
        return bool(op.event.command_queue.properties)

    x = rt.zeros(4, "int32")
    with pytest.raises(KeyError), rt.trace():
        await (inside := program.add(rt.devices[0], 4, None, x, 1))
        assert profiles(inside)
        raise KeyError
    await (after := program.add(rt.devices[0], 4, None, x, 1))
    assert not profiles(after)


@anyio_test
async def test_only_the_last_events_are_kept(rt, program, events):
    x = rt.empty(4, "int32")
    with rt.trace(max_events=10) as trace:
        for kernel in [program.set] * 90 + [program.add] * 10:
            kernel(rt.devices[0], 4, None, aiocl.InOut(x), 1)
        await rt.finish()
    assert repr(trace) == "<Trace of 10 events, 90 dropped>"
    assert [event["name"] for event in events(trace)] == ["add"] * 10
    assert "add" in " ".join(texts(trace._repr_svg_(), "title"))


@anyio_test
async def test_names_and_errors_stay_text(rt, events, tmp_path):
    name = "<script>a & \"b\" 'é'</script>"

    def broken(queue):
        raise ValueError("</title><b>\x00\udc80")

    broken.__name__ = name
    with rt.trace() as trace, pytest.raises(ValueError):
        await rt.devices[0].call(broken)
    trace.save(tmp_path / "trace.SVG")
    svg = (tmp_path / "trace.SVG").read_text(encoding="utf-8")
    (title,) = texts(svg, "title")
    assert title.startswith(name) and "error: </title><b>" in title
    assert "<script" not in svg and "href" not in svg
    assert [event["name"] for event in events(trace)] == [name]


@anyio_test
async def test_work_that_never_ran_is_left_out(rt, program, gates, events):
    with rt.trace() as trace:
        rt.devices[0].fill(rt.empty(4, "int32"), 1, wait_for=gates.new()).withdraw()
    assert events(trace) == []
    assert any("Nothing finished" in text for text in texts(trace._repr_svg_()))


@anyio_test
async def test_bad_arguments_are_refused_and_no_file_is_touched(rt, tmp_path):
    with pytest.raises(ValueError, match="max_events"):
        rt.trace(max_events=0)
    (tmp_path / "trace.png").write_text("mine")
    with rt.trace() as trace, pytest.raises(ValueError, match=r"\.json or \.svg"):
        trace.save(tmp_path / "trace.png")
    assert (tmp_path / "trace.png").read_text() == "mine"


@anyio_test
async def test_a_trace_may_outlast_its_runtime(events):
    rt = await aiocl.Runtime(two_devices()).open()
    with rt.trace() as trace:
        rt.devices[0].fill(rt.empty(4, "int32"), 1)
        await rt.aclose()
    assert [event["name"] for event in events(trace)] == ["fill"]


def test_the_timeline_example_shows_copies_beside_kernels_and_one_migration(tmp_path):
    try:
        aiocl.find_devices(at_least=2)
    except aiocl.NoDeviceError:
        pytest.skip("it needs two devices")
    path = tmp_path / "new" / "timeline.svg"
    command = [sys.executable, "-W", "error", ROOT / "examples/timeline.py", path]
    run = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert run.returncode == 0, run.stderr

    bars = {}
    for bar in ElementTree.parse(path).iterfind(".//{*}rect[{*}title]"):
        left = float(bar.get("x"))
        name = bar[0].text.split()[0].rstrip(";")
        bars.setdefault(name, []).append((left, left + float(bar.get("width"))))
    assert len(bars["migration"]) == 1
    copies = bars["write"] + bars["read"]
    assert any(a < d and c < b for a, b in bars["heat"] for c, d in copies)
