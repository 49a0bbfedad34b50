"""A stand-in ACP agent. Its messages have the shapes that Gemini CLI and OpenCode were seen to use.

$HOME/plan.json has a list of steps for each process in turn, and what it is sent goes to
$HOME/heard.jsonl. It is run without site-packages, so that it starts quickly.
"""

import json
import os
import sys

HOME = os.environ["HOME"]
OPTIONS = [
    {"optionId": "always", "kind": "allow_always", "name": "Always allow"},
    {"optionId": "once", "kind": "allow_once", "name": "Allow once"},
    {"optionId": "reject", "kind": "reject_once", "name": "Reject"},
]


def hear():
    if not (line := sys.stdin.readline()):
        sys.exit()
    with open(f"{HOME}/heard.jsonl", "a") as heard:
        heard.write(line)
    return json.loads(line)


def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, /, **fields):
    params = {"sessionId": "s", "update": {"sessionUpdate": kind, **fields}}
    say(method="session/update", params=params)


def use(tool, *, asks=True, writes=None):
    update("tool_call", status="pending", **tool)
    allowed = True
    if asks:
        params = {"sessionId": "s", "toolCall": tool, "options": OPTIONS}
        say(id=0, method="session/request_permission", params=params)
        allowed = hear()["result"]["outcome"].get("optionId") == "once"
    if allowed and writes:
        open(writes, "w").close()
    status = "completed" if allowed else "failed"
    content = [{"type": "content", "content": {"type": "text", "text": status}}]
    update("tool_call_update", toolCallId=tool["toolCallId"], status=status, content=content)


def turn(steps):
    for step in steps:
        match step:
            case str():
                update("agent_message_chunk", content={"type": "text", "text": step})
            case {"tool": _}:
                use(**step)
            case {"used": used}:
                update("usage_update", used=used, size=1048576)
            case {"wait": pid_file}:
                with open(pid_file, "w") as file:
                    file.write(str(os.getpid()))
                hear()
                return {"result": {"stopReason": "cancelled"}}
            case {"outlast": fifo}:
                # Another process opens it before it starts, and holds it until it ends.
                with open(fifo) as pipe:
                    pipe.read()
            case {"exit": code}:
                sys.exit(code)
            case _:
                return step
    return {"result": {"stopReason": "end_turn"}}


def main():
    with open(f"{HOME}/plan.json") as file:
        steps, *later = json.load(file)
    with open(f"{HOME}/plan.json", "w") as file:
        json.dump(later or [steps], file)
    named = (word[8:] for word in sys.argv if word.startswith("--model="))
    models = {"availableModels": [], "currentModelId": next(named, "auto")}
    results = {
        "initialize": {"protocolVersion": 1},
        "session/new": {"sessionId": "s", "models": models},
        "session/set_model": {},
    }
    while request := hear():
        is_prompt = request["method"] == "session/prompt"
        reply = turn(steps) if is_prompt else {"result": results[request["method"]]}
        say(id=request["id"], **reply)


main()
