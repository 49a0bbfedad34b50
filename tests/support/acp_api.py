"""A mock of Gemini's API and of Chat Completions, for the real Gemini CLI and OpenCode."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class AcpApi(ThreadingHTTPServer):
    """Answers requests from `replies`, in order, and keeps their `paths` and `bodies`.

    A reply is a text, a list of tool calls as (name, input), an HTTP status, or a function that
    gives one of these for the body. A text that ends in "..." was cut off. Each request is billed
    as 1,000 tokens in, 400 of them cached, and 25 out, 5 of them reasoning.
    """

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies, self.paths, self.bodies = [], [], []

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        api = self.server
        api.paths.append(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        api.bodies.append(f"{self.headers}{body}")
        reply = api.replies.pop(0) if api.replies else 400
        reply = reply(body) if callable(reply) else reply
        failed = isinstance(reply, int)
        self.send_response(reply if failed else 200)
        self.send_header("Content-Type", "application/json" if failed else "text/event-stream")
        self.end_headers()
        if failed:
            self.wfile.write(json.dumps({"error": {"code": reply, "message": "Mock."}}).encode())
            return
        chunk = _chat(reply, len(api.paths)) if "completions" in self.path else _gemini(reply)
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass


def _gemini(reply):
    if isinstance(reply, str):
        parts = [{"text": reply}]
    else:
        parts = [{"functionCall": {"name": name, "args": given}} for name, given in reply]
    reason = "MAX_TOKENS" if str(reply).endswith("...") else "STOP"
    usage = {"promptTokenCount": 1000, "cachedContentTokenCount": 400, "totalTokenCount": 1025}
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": reason}],
        "usageMetadata": usage | {"candidatesTokenCount": 20, "thoughtsTokenCount": 5},
    }


def _chat(reply, number):
    delta, reason = {"content": reply}, "length" if str(reply).endswith("...") else "stop"
    if not isinstance(reply, str):
        functions = ({"name": name, "arguments": json.dumps(given)} for name, given in reply)
        calls = [
            {"index": n, "id": f"call_{number}_{n}", "type": "function", "function": function}
            for n, function in enumerate(functions)
        ]
        delta, reason = {"tool_calls": calls}, "tool_calls"
    usage = {
        "prompt_tokens": 1000,
        "prompt_tokens_details": {"cached_tokens": 400},
        "completion_tokens": 25,
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}], "usage": usage}
