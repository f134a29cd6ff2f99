"""The short examples, run as a user runs them."""

import re
import subprocess
import sys

from tests.support import ROOT


def output_of(name, folder):
    command = [sys.executable, "-W", "error", ROOT / "examples" / name]
    child = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout


def test_the_quickstart_doubles_its_numbers(tmp_path):
    assert output_of("quickstart.py", tmp_path).startswith("[0. 2. 4. 6. 8.] from ")


def test_two_devices_each_run_their_own_kernels(tmp_path):
    error, *counts = re.findall(r": (\S+)$", output_of("two_devices.py", tmp_path), re.MULTILINE)
    assert float(error) < 1e-5
    assert counts == ["2", "1"]


def test_1100_kernels_on_two_devices_cost_one_migration(tmp_path):
    assert output_of("where_is_my_data.py", tmp_path).splitlines() == [
        "at first, x is on devices []",
        "after 1000 kernels on device 0, x is on devices [0]",
        "after 100 kernels on device 1, x is on devices [1]",
        "every element is 1100",
        "migrations: 1, of 262,144 bytes",
    ]
