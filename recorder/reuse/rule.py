"""The reuse rule. Pure: it reads no journal, asks no backend and has no clock.

Agents also talk through files, so an old answer can be wrong although its prompt is the same.

1. A call's *name* is the delivery that woke it, its key, and its number among equal calls which
   that delivery woke.
2. *Match.* Results whose name matches are delivered in journal order. A name that failed, never
   finished or was discarded runs live.
3. Other calls wait until nothing more matches. Records not reached by then lose their names.
4. *Borrow.* Such a call takes the earliest-called unclaimed result with its key, else runs live.
   Unless that result is sealed, its call must be later than every writing result received before
   this call, failed ones included. A person's answer is never borrowed.
5. Borrowed results are delivered oldest first, each as a new delivery.
6. Live calls start when nothing is left to deliver.
7. Once a live call may have written, unclaimed unsealed results are dropped for good.

Timers are sealed calls, but one that looks like the timeout of a call that has to run again is
waited out afresh. So is one that seems to have beaten a call that has since been edited
(`races.py`). A child workflow's script is matched like a timer, and otherwise read again.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from flowtape._recorder.journal.model import CallRef
from flowtape._recorder.reuse.writes import Write, Writes

Kind = Literal["call", "timer", "child"]
Name = tuple[int, str, int]


class Want(Struct, frozen=True, gc=False):
    """A call, a timer or a child that the script waits for."""

    kind: Kind
    number: int
    after: int
    key: str


class Record(Struct, eq=False, gc=False):
    """A result of an earlier attempt, a timer that fired in one, or a child that one loaded."""

    key: str
    # The number under which it was last delivered.
    delivery: int
    # The index of its `call` event in the journal.
    called: int = 0
    # A sealed agent could not see files. One that may have changed them has a `write`.
    sealed: bool = True
    write: Write | None = None
    # The live call that gave it. Timers and children have none.
    origin: CallRef | None = None
    # The journal does not say which timers are timeouts, as in Promise.race([agent(), timer]).
    # These two are the signs. If the call won the race, the timer later fired and woke nothing.
    woke_nothing: bool = False
    # If the timer won, the script ended without the results of calls that were made beside it.
    abandoned_calls: frozenset[Name] = frozenset()
    # A person answered in view of what came before, so the answer holds only under its own name.
    by_a_person: bool = False
    # A large result counts as several in a batch.
    weight: int = 1


class NoResult(Enum):
    """Why a name that was reached has no result."""

    FAILED = "it failed, or its result was discarded"
    UNFINISHED = "it started and never ended"
    UNSTARTED = "it never left the queue"


class Memory(Struct):
    """What earlier attempts left."""

    named: dict[Name, Record | NoResult] = {}
    nameless: list[Record] = []
    # Dropped by rule 7. Only `--reuse content` still takes them, and only as a last resort.
    dropped: list[Record] = []
    # By a timer's delivery, the calls that it seems to have beaten, and those that led to them.
    beaten: dict[int, set[Name]] = {}


class Grant(Struct, frozen=True, gc=False):
    """A delivery to make. A child that is read afresh has no record."""

    want: Want
    record: Record | None
    delivery: int


def named(wants: Iterable[Want]) -> Iterator[tuple[Name, Want]]:
    """Name wants, given in the order that they were made."""
    for after, woken in groupby(wants, attrgetter("after")):
        equals: dict[str, int] = {}
        for want in woken:
            equals[want.key] = nth = equals.get(want.key, 0) + 1
            yield (after, want.key, nth), want


class Reuse:
    """The rule over one attempt: `offer` what the script wants, deliver all `grants`, go `live`."""

    def __init__(
        self,
        memory: Memory,
        last_delivery: int,
        *,
        by_content: bool = False,
        allows: Callable[[Want, CallRef], bool] | None = None,
    ) -> None:
        """`allows` has the last word on a result. One that it refuses counts as discarded."""
        self._memory, self._by_content, self._allows = memory, by_content, allows
        self._last_delivery = last_delivery
        self._unclaimed = {r for r in memory.named.values() if isinstance(r, Record)}
        self._first_woken = _first_woken(memory)
        # By key, the records that may be borrowed. None while names still match (rule 3).
        self._borrowable: dict[str, deque[Record]] | None = None
        # Wants that have their record and await delivery: a heap, the oldest record first.
        self._claims: list[tuple[int, int, Want, Record | None]] = []
        self._claims_made = 0
        self._waiting: list[Want] = []
        self._live: list[Want] = []
        # Matched delivery -> the delivery that woke its call or timer.
        self._woken_by: dict[int, int] = {}
        # The deliveries that led, through any number of others, to a changed or failed call.
        self._led_to_change: set[int] = set()
        self._not_asked_again: set[Name] = set().union(*memory.beaten.values())
        self._writes = Writes()
        if not memory.named:
            self._stop_matching()

    def offer(self, wants: list[Want]) -> None:
        if self._borrowable is not None:
            for want in wants:
                self._borrow(want)
            return
        names = dict(named(wants))
        if self._not_asked_again:
            self._not_asked_again.difference_update(names)
        all_asked_again = cache(lambda abandoned_calls: abandoned_calls <= names.keys())
        for name, want in names.items():
            record = self._memory.named.get(name)
            if type(record) is Record:
                self._unclaimed.remove(record)
                if not self._is_allowed(record, want):
                    record = NoResult.FAILED
            if type(record) is Record:
                if not record.abandoned_calls or all_asked_again(record.abandoned_calls):
                    self._claim(want, record)
                else:
                    self._live.append(want)
                continue
            if want.kind == "call" and record in (None, NoResult.FAILED):
                self._note_change(want.after)
            (self._waiting if record in (None, NoResult.UNSTARTED) else self._live).append(want)

    def grants(self, most: int) -> list[Grant]:
        """Return the next deliveries: as many as can go before the script's next commands."""
        grants = self._next_grants(most)
        if not grants and self._borrowable is None:
            self._stop_matching()
            grants = self._next_grants(most)
        return grants

    def live(self) -> list[Want]:
        """Return the wants that nothing recorded can serve. Ask once `grants` gives none."""
        live, self._live = self._live, []
        return sorted(live, key=attrgetter("number"))

    def may_borrow_unsealed(self, wants: list[Want]) -> bool:
        """Return whether offering these could bring up a result that depends on files."""
        records = (self._borrowable.get(want.key, ()) for want in wants) if self._borrowable else ()
        return any(not record.sealed for each in records for record in each)

    def next_delivery(self) -> int:
        """Return the number under which to deliver a live result."""
        return self._number(None, None)

    def files_changed(self, call: CallRef) -> None:
        """Note that a live call, failed or not, may have written."""
        self._writes.note_live(call)

    def _next_grants(self, most: int) -> list[Grant]:
        """Take claims, oldest first, until the script's answer to them could change what is next.

        One delivery at a time would always be right, but each batch is a round trip to the script.
        Say that a script starts calls A and C and a timeout T, and that its journal has these
        deliveries: 1 is A, which woke call B; 2 is B; 3 is C; 4 is T, which woke nothing. A resume
        starts with the claims A, C and T, and takes three batches:

        1. A alone. A will wake B, whose result (2) must come before C's (3), and B has no claim
           until the script has asked for it.
        2. B and C, but not T. First the script must show whether they wake a changed call.
        3. If they did not, T fires at once. If they did, T may be that call's timeout, and firing
           it at once would end the race before the call has started. So T is waited out live.
        """
        matching = self._borrowable is None
        grants: list[Grant] = []
        # The oldest result among the calls that this batch will wake (B's, in batch 1).
        oldest_woken = math.inf
        # Whether this batch holds a delivery that may wake something (true in batch 2).
        may_wake = False
        while self._claims and self._claims[0][0] < oldest_woken and most > 0:
            age, _, want, record = self._claims[0]
            is_timeout = record is not None and record.woke_nothing
            beaten = self._memory.beaten.get(age) if matching else None
            if (is_timeout or beaten) and may_wake:
                break
            heapq.heappop(self._claims)
            if (is_timeout and want.after in self._led_to_change) or (
                beaten and any(map(self._is_edited, beaten))
            ):
                self._live.append(want)
                continue
            may_wake = not is_timeout
            oldest_woken = min(oldest_woken, self._first_woken.get(age, math.inf))
            if matching:
                self._woken_by[age] = want.after
            delivery = self._number(age if matching else None, record.write if record else None)
            grants.append(Grant(want, record, delivery))
            most -= record.weight if record else 1
        return grants

    def _note_change(self, delivery: int | None) -> None:
        while delivery is not None and delivery not in self._led_to_change:
            self._led_to_change.add(delivery)
            delivery = self._woken_by.get(delivery)

    def _is_edited(self, name: Name) -> bool:
        """Return whether the script has had what woke this call, and has not made it again."""
        after = name[0]
        return name in self._not_asked_again and (not after or after in self._woken_by)

    def _number(self, matched: int | None, write: Write | None) -> int:
        """Return a delivery's number: the recorded one if it was matched, else the next new one."""
        if (delivery := matched) is None:
            self._last_delivery = delivery = self._last_delivery + 1
        self._writes.note_delivery(delivery, write)
        return delivery

    def _claim(self, want: Want, record: Record | None) -> None:
        self._claims_made += 1
        age = record.delivery if record else -1
        heapq.heappush(self._claims, (age, self._claims_made, want, record))

    def _stop_matching(self) -> None:
        by_age = attrgetter("called")
        records = sorted([*self._unclaimed, *self._memory.nameless], key=by_age)
        if self._by_content:
            records += sorted(self._memory.dropped, key=by_age, reverse=True)
        self._borrowable = defaultdict(deque)
        for record in records:
            if not (record.woke_nothing or record.abandoned_calls or record.by_a_person):
                self._borrowable[record.key].append(record)
        for want in self._waiting:
            self._borrow(want)

    def _borrow(self, want: Want) -> None:
        records = self._borrowable.get(want.key) if self._borrowable else None
        while records:
            # A record that is too old is dropped: later calls have seen at least the same writes.
            if self._is_fresh(record := records.popleft(), want) and self._is_allowed(record, want):
                return self._claim(want, record)
        return self._claim(want, None) if want.kind == "child" else self._live.append(want)

    def _is_allowed(self, record: Record, want: Want) -> bool:
        return not (self._allows and record.origin) or self._allows(want, record.origin)

    def _is_fresh(self, record: Record, want: Want) -> bool:
        if record.sealed or self._by_content:
            return True
        return self._writes.writer_since(record.called, want.after) is None


def _first_woken(memory: Memory) -> dict[int, int]:
    """Return, for each delivery, the number of the oldest result among the calls that it woke."""
    first: dict[int, int] = {}
    for (after, _, _), record in memory.named.items():
        if isinstance(record, Record):
            first[after] = min(record.delivery, first.get(after, record.delivery))
    return first
