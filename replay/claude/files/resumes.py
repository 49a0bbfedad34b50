"""Signs of a resume, for a journal whose launches no other file names."""

from collections.abc import Hashable
from hashlib import sha256

from flowtape._recorder.journal.stored import loaded
from flowtape._replay.claude.files.model import (
    KEY_PREFIX,
    UNMARKED_RESUMES,
    ClientCall,
    ClientLaunch,
    Omission,
)
from flowtape._replay.claude.files.spill import digest_of

# A launch that has no agent running for this long, in microseconds, has probably ended.
LONG_IDLE = 30_000_000
# Where no key fits, trying each earlier one would take quadratic time.
MOST_HASHED_BYTES = 1 << 28

MAY_BE_SEVERAL = Omission(
    UNMARKED_RESUMES,
    "The journal marks no resume, so where each launch begins, and what was paid for twice, is not"
    " known. Put the main transcript, SESSION.jsonl, beside the journal.",
)


def _key_after(parent: str, prompt: str) -> str:
    """Return the key of a call that has no options. The files do not show a call's options."""
    return KEY_PREFIX + sha256(f"{parent}\0{prompt}\0{{}}".encode()).hexdigest()


class Chain:
    """Follows one launch's keys, as far as prompts alone give them."""

    def __init__(self) -> None:
        self._last = ""
        # Each key that a call of this launch is known to extend, and that call's key.
        self._next: dict[str, str] = {}
        self._latest_link: dict[str, str] = {}
        self._bytes_left = MOST_HASHED_BYTES

    def forks_at(self, key: str | None, prompt: str | None) -> bool:
        """Take the next call, and say whether it extends a key that another already has."""
        last, self._last, self._latest_link = self._last, key or "", {}
        if not key or prompt is None:
            return False
        prompt = loaded(prompt)
        for parent in (last, *self._next):
            self._bytes_left -= len(prompt) + 1000
            if self._bytes_left > 0 and _key_after(parent, prompt) == key:
                self._latest_link = {parent: key}
                return self._next.setdefault(parent, key) != key
        return False

    def restart(self) -> None:
        """Begin a new launch with the call that was taken last."""
        self._next = self._latest_link


def may_be_several(launch: ClientLaunch) -> bool:
    """Whether a resume may have begun within what is read as one launch."""
    if launch.task:
        return False
    ended: dict[Hashable, float] = {}
    busy_until, last_key, is_one_chain, has_sign = 0, "", True, False
    for call in launch.client_calls:
        prompt = loaded(call.prompt)
        digest = digest_of(prompt)
        is_one_chain &= len(call.tries) == 1
        is_one_chain &= prompt is not None and call.key == _key_after(last_key, prompt)
        has_sign |= _may_repeat(call, digest, ended) or 0 < busy_until < call.started - LONG_IDLE
        # A stalled agent's successor looks just as a resume of a call that had no result does.
        has_sign |= len(call.tries) > 1
        if call.closed is not None:
            ended.setdefault(digest, call.closed)
        busy_until, last_key = max(busy_until, call.ended), call.key or ""
    return has_sign and not is_one_chain


def _may_repeat(call: ClientCall, digest: Hashable, ended: dict[Hashable, float]) -> bool:
    """`ended` has the place of the first result for each prompt; None is any unknown prompt."""
    places = ended.values() if digest is None else map(ended.get, (digest, None))
    return any(place is not None and place < call.opened for place in places)
