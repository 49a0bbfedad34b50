"""What `stop` and `answer` have done."""

from flowtape.cli.text.next_step import answer_step, command
from flowtape.cli.text.terminal import one_line
from flowtape.operations.running.steer import Steered

_OUTCOMES = {
    ("stop", "failed"): "was stopped, and the script got null",
    ("retry", "running"): "has started afresh",
    ("retry", "cancelled"): "was cut off, but the run is pausing: it starts afresh on a resume",
    ("answer", "done"): "has its answer",
}


def steered_text(steered: Steered) -> str:
    lines = [f"{steered.status}: {one_line(steered.run_id)}"]
    if steered.call:
        is_answer = steered.action == "answer"
        otherwise = "gets your answer when you resume" if is_answer else f"is {steered.state}"
        outcome = _OUTCOMES.get((steered.action, steered.state or ""), otherwise)
        lines.append(f"  call {steered.call} {outcome}")
    if steered.questions:
        return "\n".join([*lines, f"next: {answer_step(steered.run_id, steered.questions[0])}"])
    verb = {"running": "watch", "completed": "show"}.get(steered.status, "resume")
    return "\n".join([*lines, f"next: {command(verb, steered.run_id)}"])
