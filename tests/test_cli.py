"""`aiocl devices` and `aiocl check`."""

import json
import subprocess
import sys
import textwrap

import pyopencl as cl
import pytest

from aiocl._driver import discovery
from aiocl._features.cli import main
from tests.support import ROOT


@pytest.fixture(autouse=True)
def every_device(monkeypatch):
    monkeypatch.delenv("AIOCL_DEVICES", raising=False)


@pytest.fixture
def in_children(tmp_path, monkeypatch):
    """Runs some code at the start of every child process, to make its driver misbehave."""

    def install(code):
        preamble = "import os, threading\nfrom aiocl._driver import api, discovery\n"
        preamble += "from aiocl._build import compiler\n"
        (tmp_path / "sitecustomize.py").write_text(preamble + textwrap.dedent(code))
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_python_dash_m_prints_a_row_for_each_device():
    child = subprocess.run(
        [sys.executable, "-m", "aiocl"], cwd=ROOT, capture_output=True, text=True
    )
    heading, *rows = child.stdout.splitlines()
    assert child.returncode == 0
    for row, device in zip(rows, discovery.installed(), strict=True):
        assert row[heading.index("NAME") :].startswith(device.name.strip())


def test_json_describes_each_device(capsys):
    assert main(["devices", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["name"], row["compute_units"], row["selected"]) for row in rows] == [
        (device.name.strip(), device.max_compute_units, not discovery.defect_of(device))
        for device in discovery.installed()
    ]


def test_devices_that_the_environment_leaves_out_are_listed_as_such(monkeypatch, capsys):
    monkeypatch.setenv("AIOCL_DEVICES", "abacus")
    assert main(["devices"]) == 1
    printed = capsys.readouterr()
    assert printed.out.count("not selected") == len(discovery.installed())
    assert "AIOCL_DEVICES='abacus'" in printed.err


def test_with_no_driver_the_json_is_empty_and_the_advice_is_apart(monkeypatch, capsys):
    monkeypatch.setattr(cl, "get_platforms", list)
    assert main(["devices", "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out) == []
    assert "apt install" in printed.err


def test_check_passes_on_every_device_without_a_known_defect(capsys):
    verdicts = ["FAILED" if discovery.defect_of(d) else "ok" for d in discovery.installed()]
    assert main(["check"]) == ("FAILED" in verdicts)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if not line.startswith(" ")] == verdicts
    assert all(", local memory, image" in line for line in lines if line.startswith("ok"))


def test_check_names_each_trial_that_fails_and_goes_on(in_children, capsys):
    in_children("""
        from aiocl._features import trials
        one, times_of = discovery.find_devices()[:1], api.times_of
        discovery.installed = lambda: one
        trials.TRIALS["fill"] = lambda *_: os._exit(3)
        trials._LOCAL = trials._LOCAL.replace("own[other] +", "")
        api.times_of = lambda event: tuple(1000 * time for time in times_of(event))
    """)
    assert main(["check"]) == 1
    first, *rest = (line.strip() for line in capsys.readouterr().out.splitlines())
    assert first.endswith("Passed: kernel, view, image")
    assert [line for line in rest if not line.startswith("Fix:")] == [
        "fill: The process ended with status 3.",
        "local memory: It ran, but gave wrong results.",
        "clock: It ran, but gave wrong results.",
    ]


def test_check_without_a_linker_says_what_to_install(in_children, capsys):
    in_children("""
        one = discovery.find_devices()[:1]
        discovery.installed, discovery.lacks_linker = lambda: one, lambda device: True
    """)
    assert main(["check"]) == 1
    assert "Install binutils" in capsys.readouterr().out


def test_check_outlives_a_crash_and_goes_on_to_the_next_device(in_children, tmp_path, capsys):
    in_children(f"""
        first = discovery.find_devices()[0]
        discovery.installed = lambda: [first, first]
        make_context = api.make_context

        def crash_once(devices):
            if not os.path.exists({str(tmp_path / "crashed")!r}):
                os.mkdir({str(tmp_path / "crashed")!r})
                os.write(2, b"last words \\xff")
                os.kill(os.getpid(), 15)
            return make_context(devices)

        api.make_context = crash_once
    """)
    assert main(["check"]) == 1
    first, *middle, last = capsys.readouterr().out.splitlines()
    assert first.startswith("FAILED  0")
    assert [line.split()[0] for line in middle] == ["The", "last", "Fix:"]
    assert last.startswith("ok      1")


@pytest.mark.parametrize(
    ("fault", "arguments", "words"),
    [
        ("discovery.installed = list", [], "apt install"),
        (
            "discovery.installed = threading.Event().wait",
            ["--timeout", "1"],
            "no answer within 1 s",
        ),
        ("trials.SOURCE = 'no compiler takes this'", [], "compiler is installed"),
        ("trials.SOURCE = trials.SOURCE.replace('3 *', '4 *')", [], "wrong results"),
    ],
    ids=["no driver", "hang", "build", "wrong"],
)
def test_check_names_what_failed(in_children, capsys, fault, arguments, words):
    only_one = "one = discovery.find_devices()[:1]\ndiscovery.installed = lambda: one"
    in_children(f"from aiocl._features import trials\n{only_one}\n{fault}")
    assert main(["check", *arguments]) == 1
    printed = capsys.readouterr().out
    assert printed.startswith("FAILED")
    assert words in printed


@pytest.mark.parametrize("arguments", [["list"], *(["check", "--timeout", t] for t in ("0", "x"))])
def test_bad_arguments_get_the_usage(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: aiocl" in capsys.readouterr().err
