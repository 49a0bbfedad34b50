"""Text from prompts, results, logs and errors, as spans may hold it."""

from functools import cache
from typing import Any

import msgspec
from msgspec import UNSET

from flowtape._exporters.otel import semconv
from flowtape._exporters.otel.config import SignalOptions
from flowtape._recorder.redaction import redactor
from flowtape._recorder.text import clip

Attributes = dict[str, Any]


class Content:
    """Shapes the text that is sent only on request. Unless it was asked for, there is none."""

    def __init__(self, options: SignalOptions) -> None:
        self._options = options
        self.redact = redactor(options.secrets)
        # For the few names that many spans repeat.
        self.name = cache(self.redact)

    def text(self, value: Any) -> str | None:
        if not self._options.content or value is None or value is UNSET:
            return None
        text = self.redact(value if isinstance(value, str) else msgspec.json.encode(value).decode())
        return clip(text, self._options.content_length)

    def structure(self, value: Any) -> Any:
        # Phoenix reads only JSON text; the newest conventions allow only the structure itself.
        return value if self._options.latest else msgspec.json.encode(value).decode()

    def exchange(self, given: Any, answer: Any) -> Attributes:
        asked, answered = self.text(given), self.text(answer)
        return {
            semconv.INPUT_MESSAGES: self._messages(asked, role="user"),
            semconv.OUTPUT_MESSAGES: self._messages(
                answered, role="assistant", finish_reason="stop"
            ),
        }

    def _messages(self, text: str | None, **fields: str) -> Any:
        if text is None:
            return None
        return self.structure([{**fields, "parts": [{"type": "text", "content": text}]}])
