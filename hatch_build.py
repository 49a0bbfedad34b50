"""Puts each bundled workflow into the wheel whole, so that a copy also runs in Claude Code."""

import runpy
from pathlib import Path
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WholeWorkflows(BuildHookInterface):
    def initialize(self, version, build_data):
        self._folder = TemporaryDirectory()
        if version == "editable":
            return
        package = Path(self.root, "flowtape")
        join = runpy.run_path(str(package / "_recorder/script/bundled_helpers.py"))["with_helpers"]
        for source in package.glob("workflows/*.js"):
            whole = Path(self._folder.name, source.name)
            whole.write_bytes(join(source.read_text(encoding="utf-8")).encode())
            build_data["force_include"][str(whole)] = f"flowtape/workflows/{source.name}"

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()
