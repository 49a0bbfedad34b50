"""Answers from a JSON file, which maps a part of a prompt to its answer."""

import json
from pathlib import Path

import flowtape


class Canned(flowtape.BackendPlugin):
    sealed = True
    metered = True

    def __init__(self, options: flowtape.BackendOptions) -> None:
        if not (file := options.environment.get("CANNED_ANSWERS")):
            raise flowtape.InputError("Set CANNED_ANSWERS to a JSON file of answers.")
        self.answers: dict[str, object] = json.loads(Path(file).read_bytes())

    async def ask(self, task: flowtape.Task, progress: flowtape.Progress) -> object:
        for part, answer in self.answers.items():
            if part in task.prompt:
                # A real backend passes on the counts that its provider gave.
                progress.request(input_tokens=len(task.prompt.split()), output_tokens=1, cost_usd=0)
                return answer
        raise flowtape.BackendError("invalid_request", "No canned answer fits this prompt.")
