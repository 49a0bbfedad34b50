"""Reads a shell command without running it. `analysis` says what that can and cannot tell."""

from flowtape._recorder.workspace.shell.analysis import ShellUse, analyse

__all__ = ["ShellUse", "analyse"]
