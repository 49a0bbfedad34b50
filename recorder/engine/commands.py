"""Journals what a script does, with what only the recorder can add: times, keys and sources."""

from pathlib import Path

from flowtape._recorder.engine.launch import Launch
from flowtape._recorder.engine.routing import Router
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.keys import OPTIONS, Keys
from flowtape._recorder.journal.model import SCRIPT_TRUSTED
from flowtape._recorder.journal.repeats import Repeats
from flowtape._recorder.journal.storage.writer import MemoryWriter
from flowtape._recorder.journal.views.undefined_in_prompt import UndefinedFinder
from flowtape._recorder.platform.clock import now
from flowtape._recorder.script import children
from flowtape._recorder.script.protocol import Output
from flowtape._recorder.script.source import Script, recorded_script

MOST_UNDEFINED_NOTICES = 5


class CommandWriter:
    def __init__(self, launch: Launch, router: Router | None, journal: MemoryWriter) -> None:
        self._launch, self._router, self._journal = launch, router, journal
        self._run = run = journal.recording.run
        self._keys, self._repeats = Keys(run), Repeats(run)
        self._undefined = UndefinedFinder(run, run.latest)
        self._undefined_notices = 0
        self._known_options = set(OPTIONS)
        self._definitions: dict[str, str | None] = {}
        self._asked: dict[int, ev.ChildAsked] = {}
        self._children: dict[tuple[str | None, str | None], Script] = {}

    def take(self, outputs: list[Output]) -> None:
        at = now()
        for output in outputs:
            if isinstance(output, ev.SchemaStored):
                self._journal.store_schema(output)
                continue
            output.at = at
            if isinstance(output, ev.CallMade):
                self._take_call(output)
                continue
            if isinstance(output, ev.ChildAsked):
                self._asked[output.child] = output
            self._journal.append(output)

    def load_child(self, child: int, delivery: int) -> ev.ChildLoaded:
        """Return the delivery that answers a workflow(), with its source journalled."""
        loaded = ev.ChildLoaded(delivery=delivery, child=child, at=now())
        asked = self._asked.pop(child)
        try:
            if (target := (asked.name, asked.path)) not in self._children:
                self._children[target] = self._find_child(asked)
            if self._router:
                self._router.check_needs(self._children[target])
            self._journal.store_source(self._children[target].text)
            loaded.script = self._children[target].ref
        except ScriptError as error:
            loaded.error = children.failure_of(asked, error)
        return loaded

    def _take_call(self, call: ev.CallMade) -> None:
        if "agentType" in call.options:
            call.definition = self._definition(str(call.options["agentType"]))
        call.key = self._keys.in_run(call)
        self._journal.append(event := self._repeats.shortest(call))
        for option in call.options.keys() - self._known_options if call.options else ():
            self._known_options.add(option)
            self._note("unknown-option", call, f"has the option {option!r}, which is ignored")
        if self._undefined_notices < MOST_UNDEFINED_NOTICES and (
            word := self._undefined.find(call.prompt)
        ):
            self._undefined_notices += 1
            self._note("undefined-in-prompt", call, f"has `{word}` in its prompt; check the args")
        if event is not call:
            # The recording has the earlier call's prompt, so this copy need not outlive its turn.
            call.prompt = ""

    def _note(self, code: str, call: ev.CallMade, problem: str) -> None:
        where = f" (line {call.line})" if call.line else ""
        message = f"Call {call.call}{where} {problem}."
        self._journal.append(ev.Noted(code=code, message=message, call=call.call, at=call.at))

    def _definition(self, agent_type: str) -> str | None:
        if agent_type not in self._definitions:
            from flowtape._recorder.workspace.agent_types import find_definition

            text = find_definition(agent_type, self._launch.cwd, self._launch.environment)
            self._definitions[agent_type] = text and self._journal.store_source(text)
        return self._definitions[agent_type]

    def _find_child(self, asked: ev.ChildAsked) -> Script:
        """The file as it is now, else the source that an earlier attempt recorded."""
        launch = self._launch
        language = launch.script.ref.language
        try:
            found = children.find_child(asked, launch.saved, language)
        except children.MissingChild:
            recorded = self._recorded_child(asked)
            if not recorded or recorded.language != language:
                raise
            if self._router and self._is_someone_elses(recorded):
                self._router.outside_script = True
            return recorded_script(recorded, self._run.sources)
        return self._before_upgrade(asked, found) or found

    def _before_upgrade(self, asked: ev.ChildAsked, found: Script) -> Script | None:
        """A bundled child stays as it was recorded, or its new prompts would be paid for again."""
        bundled, parent = self._launch.saved.bundled, self._launch.script.ref
        if Path(found.ref.path).parent != bundled:
            return None
        # A bundled parent needs the children of its own release.
        of_parent = parent.source if Path(parent.path).parent == bundled else None
        recorded = self._recorded_child(asked, of_parent)
        if not recorded or not self._run.sources[recorded.source]:
            return None
        # flowtape may be installed elsewhere by now.
        was_bundled = Path(recorded.path).parts[-3:] == Path(found.ref.path).parts[-3:]
        if not was_bundled or recorded.language != "javascript" or self._is_someone_elses(recorded):
            return None
        return recorded_script(recorded, self._run.sources)

    def _is_someone_elses(self, child: ev.ScriptRef) -> bool:
        """The user's own --script can still reach a child that only a recording holds."""
        attempts, first = self._run.attempts, self._run.first_local_attempt - 1
        notices = (notice.code for each in attempts[first:] for notice in each.notices)
        if self._launch.trusts_recording or SCRIPT_TRUSTED in notices:
            return False
        theirs = (ref.source for each in attempts[:first] for ref in each.children.values())
        return child.source in theirs

    def _recorded_child(
        self, asked: ev.ChildAsked, parent_source: str | None = None
    ) -> ev.ScriptRef | None:
        for attempt in reversed(self._run.attempts[:-1]):
            if parent_source not in (None, attempt.started.script.source):
                continue
            for old in (each for each in attempt.commands if isinstance(each, ev.ChildAsked)):
                same = old.name == asked.name and old.path == asked.path
                if same and old.child in attempt.children:
                    return attempt.children[old.child]
        return None
