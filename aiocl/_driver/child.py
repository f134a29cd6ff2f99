"""Running code in another process, since a broken driver may abort or hang its own."""

from __future__ import annotations

import os
import subprocess
import sys


def run_python(
    code: str, *args: str, timeout: float, **env: str
) -> subprocess.CompletedProcess[str]:
    """The child finds the same modules as this process."""
    return subprocess.run(
        [sys.executable, "-P", "-c", code, *args],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **env},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
