"""Finds the earlier call that each call stands in for, so that an edit reads as an edit.

It is a guess made for people, and never decides what is reused. It takes linear time: each pass
pairs the calls that are left, in order, within groups that share a place.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from hashlib import sha256
from operator import add, attrgetter

from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call

# Two prompts are alike if they share this much of the shorter one's words.
ALIKE = 0.5
COMPARED_CHARACTERS = 4000


def identity(call: Call) -> str:
    """Return what equal calls have in common. An imported call may have lost its prompt."""
    made = call.made
    return made.key if made.key and (not made.client_key or call.prompt) else made.client_key or ""


class PairedCall:
    """A call, what tells its place in its attempt, and its partner in the other attempt."""

    __slots__ = ("anchor", "call", "key", "partner", "waker")

    def __init__(self, call: Call, waker: "PairedCall | None") -> None:
        self.call, self.key, self.waker = call, identity(call), waker
        # The key of the nearest call before this one that both sides have.
        self.anchor = ""
        self.partner: PairedCall | None = None

    @property
    def prompt(self) -> str | bytes:
        """What equal prompts have in common. Groups of long ones would not fit in memory."""
        prompt = self.call.prompt
        return sha256(prompt.encode()).digest() if len(prompt) > 200 else prompt


def paired_calls(attempt: Attempt) -> list[PairedCall]:
    answered = {
        event.delivery: event.call
        for event in attempt.deliveries
        if isinstance(event, ev.Answered | ev.Reused)
    }
    pairs: list[PairedCall] = []
    for call in attempt.calls:
        waker = answered.get(call.made.after, 0)
        pairs.append(PairedCall(call, pairs[waker - 1] if 0 < waker <= len(pairs) else None))
    return pairs


def pair(old: list[PairedCall], new: list[PairedCall], *, finished: bool) -> list[PairedCall]:
    """Set the `partner` of each new call that has one, and return the old calls that have none.

    Unless the new side is `finished`, an old call may yet come, so position alone proves little.
    """
    for paired in old:
        paired.partner = None
    taken: set[PairedCall] = set()

    def match(place: Callable[[PairedCall], Hashable], *, alike: bool = False) -> None:
        if len(taken) < min(len(old), len(new)):
            seekers = [paired for paired in new if not paired.partner]
            _match([paired for paired in old if paired not in taken], seekers, place, alike, taken)

    if _overlap(old, new, "key"):
        match(lambda paired: (paired.key, paired.call.made.label, _woken_by(paired)))
        match(lambda paired: paired.key)
    _set_anchors(old, taken.__contains__)
    _set_anchors(new, lambda paired: paired.partner is not None)
    if len(taken) < min(len(old), len(new)) and _overlap(old, new, "prompt"):
        match(lambda paired: paired.prompt or None)
    if _overlap(old, new, "call.made.label"):
        match(
            lambda paired: (
                paired.call.made.label and (paired.call.made.phase, paired.call.made.label)
            )
        )
    match(lambda paired: (_woken_by(paired), paired.anchor), alike=True)
    match(_woken_by, alike=True)
    match(lambda paired: paired.anchor, alike=True)
    match(lambda paired: True, alike=True)
    if finished:
        match(lambda paired: (paired.anchor, paired.call.made.phase, paired.call.made.label))
    return [paired for paired in old if paired not in taken]


def _overlap(old: list[PairedCall], new: list[PairedCall], field: str) -> bool:
    """Whether a pass on this field can pair anything. Asking costs a fraction of the pass."""
    get = attrgetter(field)
    return not set(filter(None, map(get, old))).isdisjoint(map(get, new))


def _match(
    old: list[PairedCall],
    new: list[PairedCall],
    place: Callable[[PairedCall], Hashable],
    alike: bool,
    taken: set[PairedCall],
) -> None:
    groups: dict[Hashable, list[PairedCall]] = defaultdict(list)
    for paired in reversed(old):
        groups[place(paired)].append(paired)
    groups.pop(None, None)
    for paired in new if groups else ():
        group = groups.get(place(paired))
        if group and (not alike or _are_alike(group[-1].call.prompt, paired.call.prompt)):
            paired.partner = group.pop()
            taken.add(paired.partner)


def _woken_by(paired: PairedCall) -> str:
    """Return the key, on the old side, of the call whose result woke this one."""
    return (paired.waker.partner or paired.waker).key if paired.waker else ""


def _set_anchors(pairs: list[PairedCall], is_shared: Callable[[PairedCall], bool]) -> None:
    anchor = ""
    for paired in pairs:
        paired.anchor = anchor
        if is_shared(paired):
            anchor = paired.key


def _letter_pairs(text: str) -> set[str]:
    return set(map(add, text, text[1:COMPARED_CHARACTERS]))


def _are_alike(old: str, new: str) -> bool:
    # Most edits leave one half of a prompt as it was, which is quicker to see.
    half = min(len(old), len(new)) // 2 + 1
    if old[:half] == new[:half] or old[-half:] == new[-half:]:
        return True
    before, after = set(old[:COMPARED_CHARACTERS].split()), set(new[:COMPARED_CHARACTERS].split())
    if len(before) < 3 or len(after) < 3:
        # Too short for words, or in a language that is written without spaces.
        before, after = _letter_pairs(old), _letter_pairs(new)
    return len(before & after) >= ALIKE * min(len(before), len(after))
