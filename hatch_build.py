"""With AIOCL_COMPILE=1, a wheel gets the engine's hot modules compiled by mypyc.

They are the same files that Python otherwise interprets. Two kinds of module must stay out:
those that check users' arguments, since compiled code raises its own TypeError for a value that
does not fit an annotation, and those that await, since cancelling compiled code warns on 3.12.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# A compiled class can be subclassed only by a compiled class, so each comes with its subclasses.
HOT_MODULES = {
    "_api": "launcher",
    "_driver": "layout",
    "_engine": "admission planner replays",
    "_exec": "bands batches binding checking compute device foreign kernels limiter pace progress "
    "routes stream transfers",
    "_loop": "lock",
    "_memory": "bounce pool residency storage",
    "_placing": "auto bands costs shares trials",
    "_plan": "coherence footprints graph groups intervals loans node priorities ranges readers "
    "scopes summary",
}
WANTED = os.environ.get("AIOCL_COMPILE") == "1"


class Compile(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return ["mypy>=2.5", "setuptools", *self.metadata.core.dependencies] if WANTED else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # In an editable install, compiled modules would hide every later change to their sources.
        if not WANTED or version == "editable":
            return
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        shutil.copytree(Path(self.root, "aiocl"), scratch / "aiocl")
        paths = [
            f"aiocl/{part}/{n}.py" for part, names in HOT_MODULES.items() for n in names.split()
        ]
        # Errors in the other modules are those of extras that are not installed here.
        options = ["--follow-imports=silent", "--ignore-missing-imports"]
        subprocess.run([sys.executable, "-m", "mypyc", *options, *paths], cwd=scratch, check=True)
        shutil.rmtree(scratch / "build")
        for path in scratch.rglob(f"*{EXTENSION_SUFFIXES[0]}"):
            build_data["force_include"][str(path)] = path.relative_to(scratch).as_posix()
        build_data.update(pure_python=False, infer_tag=True)
