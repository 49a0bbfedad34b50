"""What an agent program is asked in one try."""

import msgspec

from flowtape._recorder.backends.contract import Task
from flowtape._recorder.backends.programs.schemas import Schema

_GO_ON = (
    "You were cut off. Go on with the task, and repeat no step that is done. If you cannot tell "
    "whether your last step took effect, check first. End with your whole answer."
)


def prompt_for(task: Task) -> str:
    """Return the task itself, or the request to go on with it or to correct its answer."""
    if not task.rejections:
        return _GO_ON if task.session else task.prompt
    last = task.rejections[-1]
    if task.session:
        return last.feedback
    # Without its conversation, the agent does not remember having answered.
    return (
        "The task below is done. Do not work on it again, use tools or change files. "
        "Only correct the answer, keeping its content.\n\n"
        f"<task>\n{task.prompt}\n</task>\n\n<answer>\n{last.output}\n</answer>\n\n{last.feedback}"
    )


def with_schema(prompt: str, schema: Schema | None) -> str:
    """Return the prompt, followed by the schema if there is one."""
    if schema is None:
        return prompt
    return (
        f"{prompt}\n\nAnswer with one JSON object, and nothing else, that fits this JSON Schema:\n"
        f"{msgspec.json.encode(schema).decode()}\n"
    )
