"""Foresees whether any of some calls will start, so that no edits are taken out for nothing.

It looks at what the scheduler will ask of each call, and counts nothing against a cap.
"""

import shlex

from flowtape._recorder.engine.call_context import CallContext
from flowtape._recorder.engine.errors import CallFailed, Paused
from flowtape._recorder.journal.model import Call
from flowtape._recorder.permissions import may_execute
from flowtape._recorder.script.options import malformed_command


def may_any_start(calls: list[Call], context: CallContext, budget_spent: int) -> bool:
    """Ask only while no call is running: its estimate may give way to a smaller total."""
    settings, caps, cache = context.launch.settings, context.caps, context.files.cache
    is_spent = settings.budget is not None and budget_spent >= settings.budget
    is_capped = is_spent or caps.calls >= settings.max_agents or caps.reached()

    def may_start(call: Call) -> bool:
        try:
            context.router.route(call.made.options)
        except (CallFailed, Paused):
            return False
        if call.is_command:
            is_valid = not malformed_command(call.prompt)
            return is_valid and may_execute(shlex.split(call.prompt), settings)
        is_with_a_worker = context.router.workers and context.in_flight.has(call)
        return bool(not is_capped or is_with_a_worker or (cache and cache.may_have(call)))

    return not context.paused and any(may_start(each) for each in calls if not each.asks_a_person)
