"""Agents that speak the Agent Client Protocol, version 1: one process for each try.

`gemini`, `opencode` and `unknown` are the backends. Each is a profile, and shares the rest.
"""
