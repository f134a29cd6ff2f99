"""The soak, in short."""

import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("options", [[], ["--loop", "trio", "--like-a-gpu"]], ids=" ".join)
def test_a_short_soak_gives_no_wrong_answer_no_hang_and_no_growth(options):
    pytest.importorskip("psutil")
    if options:
        pytest.importorskip("trio")
    command = [sys.executable, "-m", "tests.soak", "--requests", "4000", "--seconds", "150"]
    done = subprocess.run([*command, *options], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "No wrong answer" in done.stdout
