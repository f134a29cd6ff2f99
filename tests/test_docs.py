"""The Python blocks of the README and of each docs page run, in order."""

import ast
import asyncio
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


PAGES = [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks_of(p)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    if page.name == "dask.md":
        pytest.importorskip("distributed")
    command = [sys.executable, __file__, str(page)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "nothing awaited it" not in result.stderr


def test_the_set_up_for_pytest_asyncio_blames_the_right_test(tmp_path):
    page = (ROOT / "docs" / "testing.md").read_text("utf-8")
    for name, text in re.findall(r'(?ms)^```\w+ title="(.*?)"\n(.*?)^```', page):
        (tmp_path / name).write_text(text)
    careless = "async def test_careless(rt): rt.devices[0].call(lambda queue: 1 / 0)"
    (tmp_path / "test_careless.py").write_text(careless)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:anyio"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "ERROR test_careless.py::test_careless" in output and "2 passed, 1 error" in output


def run_page(page):
    namespace = {"__name__": "__main__"}
    with asyncio.Runner() as runner:
        for number, block in enumerate(blocks_of(page), 1):
            name = f"{page.name}, block {number}"
            outcome = eval(compile(block, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
            if inspect.iscoroutine(outcome):
                runner.run(outcome)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
