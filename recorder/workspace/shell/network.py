"""Sees use of the network in a command that is not understood. It misses what scripts do inside."""

import re

# Where a program's name can stand: first in a command, or after a program that runs another.
_START = r"(?:^|[;&|(`{\n]|\s-l?c\s++[\"']?)[ \t]*+"
_RUNNERS = r"if|then|else|do|while|until|!|time|env|exec|command|sudo|nohup|timeout|xargs"
_BEFORE = rf"(?:(?:{_RUNNERS}|\w{{1,99}}=\S{{0,200}}|[-\d]\S{{0,99}})[ \t]++){{0,8}}+"
_FOLDER = r"(?:/[\w/.-]{0,99}/)?"
_PROGRAMS = (
    r"curl|wget|gh|glab|ssh|scp|sftp|nc|ping|dig|aws|gcloud|az|kubectl"
    r"|git(?: +-[Cc] +\S{1,200}| +--\S{1,200}){0,8} +(?:fetch|pull|push|clone|ls-remote)"
    r"|(?:npm|pnpm|yarn|bun|cargo|go|uv|(?:uv |python3? -m )?pip3?|brew|apt|apt-get|docker)"
    r" +(?:install|add|ci|get|download|update|view|publish|pull|push)"
)
_USE = re.compile(rf"{_START}{_BEFORE}{_FOLDER}(?:{_PROGRAMS})(?![\w./=-])|/dev/(?:tcp|udp)/")
_ENDS = 20_000


def uses_network(command: str) -> bool:
    # The middle of a huge command is the text of a file that it writes.
    return any(_USE.search(part) for part in {command[:_ENDS], command[-_ENDS:]})
