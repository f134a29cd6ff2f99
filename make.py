"""The project's commands, for any system: python make.py COMMAND [ARGUMENTS]

    demo    Filter pictures on all devices into out/. Name your own, or get samples.
    test    Run the tests. The arguments are pytest's.
    lint    Run ruff, mypy and the import rules.
    docs    Write docs/api.md from the docstrings, and build the manual into site/.
    bench   Run the benchmarks.
    soak    Run a long test of a service.

Each sets up .venv, or the folder in $VENV, and on x86-64 gets a CPU driver if none works.
"""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / os.environ.get("VENV", ".venv")
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# Each has an extra, and its steps. The user's arguments go to the last.
COMMANDS = {
    "demo": ("demo", ["python examples/photo_pipeline.py --out out"]),
    "test": ("test", ["python -m pytest -n 2"]),
    "lint": ("dev", ["ruff check", "ruff format --check", "mypy --strict aiocl", "lint-imports"]),
    "docs": ("dev", ["python tools/reference.py", "zensical build --strict --clean"]),
    "bench": ("test", ["python -m benchmarks"]),
    "soak": ("test", ["python -m tests.soak"]),
}
_VENDORS = r"SOFTWARE\Khronos\OpenCL\Vendors"


def run(program: str, *arguments: str) -> None:
    subprocess.run([PYTHON.with_stem(program), *arguments], cwd=ROOT, check=True)


def install(extra: str) -> None:
    stamp, wanted = VENV / f".has-{extra}", (ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)
    if not (PYTHON.exists() and PYTHON.with_stem("pip").exists()):
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Installing into {VENV}", flush=True)
        run("python", "-m", "pip", "install", "--quiet", "--editable", f".[cpu,{extra}]")
        stamp.write_bytes(wanted)


def has_a_device() -> bool:
    every = os.environ | {"AIOCL_DEVICES": "", "PYOPENCL_CTX": ""}
    listing = subprocess.run([PYTHON, "-m", "aiocl"], cwd=ROOT, env=every, capture_output=True)
    return listing.returncode == 0


@contextlib.contextmanager
def a_driver() -> Iterator[None]:
    """The `cpu` extra has PoCL only for Linux, and that is too old for the newest processors."""
    with contextlib.ExitStack() as stack:
        if not has_a_device() and sysconfig.get_platform() in ("linux-x86_64", "win-amd64"):
            driver = VENV / (
                "Library/bin/intelocl64.dll" if os.name == "nt" else "lib/libintelocl.so"
            )
            if not driver.exists():
                print("No OpenCL driver works, so installing Intel's for the CPU", flush=True)
                more = [] if os.name == "nt" else ["intel-cmplr-lib-rt"]  # It needs that, unsaid.
                run("python", "-m", "pip", "install", "--quiet", "intel-opencl-rt", *more)
            if os.name == "nt":
                os.environ["PATH"] += os.pathsep + str(driver.parent)
                os.environ["OCL_ICD_FILENAMES"] = str(driver)
                if not has_a_device():
                    stack.enter_context(registered(driver))
            else:  # The loader in pyopencl's wheel also looks here.
                for folder in VENV.glob("lib/*/site-packages/pyopencl/.libs"):
                    (folder / "intel.icd").write_text(f"{driver}\n")
        yield


@contextlib.contextmanager
def registered(driver: Path) -> Iterator[None]:
    """In an administrator's process, the loader ignores its variables, but reads the registry."""
    import winreg

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(PermissionError):  # Then the command says what is wrong.
            key = stack.enter_context(winreg.CreateKey(winreg.HKEY_LOCAL_MACHINE, _VENDORS))
            winreg.SetValueEx(key, str(driver), 0, winreg.REG_DWORD, 0)
            stack.callback(winreg.DeleteValue, key, str(driver))
            print(f"Listing Intel's driver in HKLM\\{_VENDORS} until this command ends", flush=True)
        yield


def main(name: str = "", *arguments: str) -> None:
    if name not in COMMANDS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"aiocl needs Python 3.11 or later, but this is {platform.python_version()}.")
    extra, steps = COMMANDS[name]
    if Path.cwd() != ROOT:  # The steps run there.
        arguments = tuple(
            str(Path(each).absolute()) if Path(each.partition("::")[0]).exists() else each
            for each in arguments
        )
    install(extra)
    with contextlib.nullcontext() if extra == "dev" else a_driver():
        for step in steps:
            run(*step.split(), *(arguments if step is steps[-1] else ()))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)
