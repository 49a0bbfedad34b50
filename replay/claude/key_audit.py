"""Recomputes the keys that Claude Code gave a run's calls, from the recording alone.

Each imported attempt's script runs again on its recorded deliveries. A key is wrong only under a
scheme that is known to be the client's: what a later client may have changed is unverifiable.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from flowtape._recorder.context import Context
from flowtape._recorder.errors import ScriptError
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, CallRef, Run
from flowtape._recorder.journal.recording import Recording
from flowtape._recorder.platform.blocking import wait_for
from flowtape._recorder.script import protocol
from flowtape._recorder.script.source import recorded_script
from flowtape._recorder.text import count
from flowtape._replay.batches import next_deliveries
from flowtape._replay.claude.convert import keys
from flowtape._replay.claude.convert.find_script import MISSING_CHILD
from flowtape._replay.claude.convert.keys import Scheme
from flowtape._replay.claude.convert.match_calls import BATCH
from flowtape._replay.claude.files.model import KEY_PREFIX, version_of
from flowtape._replay.claude.replay_check import omissions_of, with_script


class KeyCheck(Struct, frozen=True, kw_only=True):
    """`checked` keys were recomputed. `unverifiable` says why any others were not."""

    checked: int = 0
    matched: int = 0
    # "flat" or "branching", or both with a comma between if the client changed between launches.
    scheme: str | None = None
    unverifiable: str | None = None
    # The calls whose key is not what the script gives.
    wrong: list[CallRef] = []


class _KeyReplay:
    """Gives a script an attempt's deliveries for as long as it makes that attempt's calls."""

    def __init__(self, run: Run, attempt: Attempt, scheme: Scheme) -> None:
        self._run, self._attempt, self.scheme = run, attempt, scheme
        self._delivered, self._has_strayed = 0, False
        self._calls: list[ev.CallMade] = []
        self.matched: list[int] = []
        # Calls that are as the script makes them, but for their key; and those that are not.
        self.rekeyed: list[int] = []
        self.changed: list[int] = []

    def take_part(self, commands: list[protocol.Output]) -> None:
        calls, launch = self._attempt.calls, self._attempt.started.launch
        for command in () if self._has_strayed else commands:
            if isinstance(command, ev.CallMade) and command.call <= len(calls):
                self._calls.append(command)
                # The recorded prompt may be on disk, and then this one need not stay in memory.
                if (recorded := calls[command.call - 1].made.prompt) == command.prompt:
                    command.prompt = recorded
                elif not (launch and launch.followed):
                    self._has_strayed = True
                    return

    async def exchange(self, commands: list[protocol.Output]) -> Sequence[protocol.Input] | None:
        self.take_part(commands)
        if self._has_strayed:
            return None
        batch = next_deliveries(self._attempt, self._delivered, BATCH)
        self._delivered += len(batch)
        return [self._input(event) for event in batch] or None

    def compare(self) -> None:
        recorded = [call.made for call in self._attempt.calls]
        if self.scheme == "flat":
            chain = keys.FlatChain(
                lambda call, key: key == recorded[call.call - 1].client_key,
                self._attempt.started.recorder,
            )
            chain.pending += self._calls
            while chain.pending:
                if not list(chain.confirmed()):
                    chain.take()
        for call, came in zip(self._attempt.calls, self._calls, strict=False):
            if (made := call.made).client_key is None:
                continue
            if made.prompt != came.prompt:
                self.changed.append(made.call)
            else:
                fits = made.client_key == came.client_key
                # A call with no line is as the files show it, and may not be the script's at all.
                group = self.matched if fits else self.rekeyed if made.line else self.changed
                group.append(made.call)

    def _input(self, event: ev.Delivery) -> protocol.Input:
        given = protocol.input_for(event, self._attempt, self._run)
        if isinstance(given, protocol.Result):
            given.note = self._attempt.calls[given.call - 1].made.client_salt
        elif isinstance(given, protocol.Load):
            return keys.traced_input(given, self.scheme)
        return given


def check_keys(recording: Recording, context: Context) -> KeyCheck:
    return wait_for(_check(recording.run, context))


async def _check(whole: Run, context: Context) -> KeyCheck:
    matched, wrong, schemes, reasons = 0, [], [], []
    for stored in (each for each in whole.attempts if each.imported):
        run, attempt = await _with_children(whole, stored, context)
        keyed = [call.made for call in attempt.calls if call.made.client_key]
        key_replay = await _replay_keys(run, attempt) if keyed else None
        found, wrong_calls, why = _judge(run, attempt, keyed, key_replay)
        matched += found
        numbers = {call.made.client_key: call.number for call in stored.calls}
        wrong_keys = ((attempt.calls[call - 1].made.client_key, call) for call in wrong_calls)
        wrong += [
            CallRef(stored.number, n if attempt is stored else numbers.get(key, 1))
            for key, n in wrong_keys
        ]
        schemes += [key_replay.scheme] if key_replay and found else []
        if left := len(keyed) - found - len(wrong_calls):
            reasons.append(
                f"{count(left, 'key')} of attempt {stored.number} cannot be checked. {why}"
            )
    return KeyCheck(
        checked=matched + len(wrong),
        matched=matched,
        scheme=", ".join(dict.fromkeys(schemes)) or None,
        unverifiable=" ".join(reasons) or None,
        wrong=wrong,
    )


async def _with_children(run: Run, attempt: Attempt, context: Context) -> tuple[Run, Attempt]:
    """A child workflow that was missing when the run was imported may be at hand now."""
    if any(notice.code == MISSING_CHILD for notice in attempt.notices):
        script = recorded_script(attempt.started.script, run.sources)
        copy, again = await with_script(run, attempt, script, context)
        if again.started.launch and again.started.launch.reproduced:
            return copy, again
    return run, attempt


async def _replay_keys(run: Run, attempt: Attempt) -> _KeyReplay | None:
    started, best = attempt.started, None
    cached = (call.made for call in attempt.calls if _was_cached(call, run))
    salts = {made.client_key or "": made.client_salt for made in cached if made.client_salt}
    for scheme in keys.schemes_for(started.recorder):
        key_replay = _KeyReplay(run, attempt, scheme)
        try:
            script = recorded_script(started.script, run.sources)
            await keys.drive_keyed(script, started.args, scheme, salts, key_replay)
        except ScriptError:
            return None
        key_replay.compare()
        if best is None or len(key_replay.matched) > len(best.matched):
            best = key_replay
        if not (key_replay.rekeyed or key_replay.changed):
            break
    return best


def _was_cached(call: Call, run: Run) -> bool:
    """A launch that was imported twice over reuses results that the client ran live."""
    if call.origin is None:
        return False
    own, source = (run.attempts[each.attempt - 1].started for each in (call, call.origin))
    tasks = [each.launch.task if each.launch else None for each in (own, source)]
    return tasks[0] != tasks[1] or own.at != source.at or own.at == 0


def _may_be_reordered(attempt: Attempt, source: str, last: int, rekeyed: list[int]) -> bool:
    """What races on one chain may have come in another order, which spoils the keys from there on.

    Damage to a key spoils that key alone.
    """
    if not rekeyed or rekeyed[-1] != last:
        return False
    has_cached = any(call.origin for call in attempt.calls)
    if len(rekeyed) == 1:
        # Two fan-outs on one chain can join in either order if both are answered from the cache.
        return has_cached and "Promise." in source
    woken = Counter(call.made.after for call in attempt.calls)
    has_raced = any(woken[attempt.calls[call - 1].made.after] > 1 for call in rekeyed)
    return has_raced or has_cached or bool(attempt.children)


def _judge(
    run: Run, attempt: Attempt, keyed: list[ev.CallMade], key_replay: _KeyReplay | None
) -> tuple[int, list[int], str]:
    """Return how many keys match, which are wrong, and why any others cannot be checked."""
    omissions = " ".join(omissions_of(attempt))
    if key_replay is None:
        return 0, [], omissions or "Its script cannot be run."
    is_newer = version_of(attempt.started.recorder) > keys.NEWEST_KNOWN
    is_renamed = not any((made.client_key or "").startswith(KEY_PREFIX) for made in keyed)
    # If several calls match and none of their keys do, the scheme has changed; damage spoils one.
    none_fits = not key_replay.matched and len(key_replay.rekeyed) > 1
    if is_renamed or (key_replay.rekeyed and (is_newer or none_fits)):
        why = f"{attempt.started.recorder} makes keys in a way that this flowtape does not know."
        return len(key_replay.matched), [], f"{why} Calls were matched by their prompts."
    if omissions:
        return len(key_replay.matched), [], omissions
    source = run.sources[attempt.started.script.source]
    if not key_replay.changed and _may_be_reordered(
        attempt, source, keyed[-1].call, key_replay.rekeyed
    ):
        why = "They may depend on the order of simultaneous calls, which was not recorded."
        return len(key_replay.matched), [], why
    wrong_calls = sorted(key_replay.rekeyed + key_replay.changed)
    return len(key_replay.matched), wrong_calls, "The script does not make their calls."
