"""The one budget of all runs that models start.

Each run's process charges a ledger in the store as it spends, and looks there before each request.
So runs at the same time see each other's spending, and neither a new server nor removing a run
gives anything back. If the ledger cannot be kept, nothing more is spent.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import Struct

from flowtape._recorder.engine.delegation import SHARED_CALLS, SHARED_SPEND
from flowtape._recorder.engine.errors import Paused
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.storage import files
from flowtape._recorder.platform.clock import now
from flowtape._recorder.settings import Amount, Count, Price

# Counted as free, a model without a price would be a way round the budget.
ASSUMED_PRICE = Price(input=15, output=75)

_SETUP = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS spent (at INTEGER, cost REAL, tokens INTEGER, calls INTEGER);
CREATE INDEX IF NOT EXISTS by_time ON spent (at, cost, tokens, calls);
"""
_SUM = "SELECT total(cost), total(tokens), total(calls) FROM spent WHERE at >= ?"
# One statement, so that two runs cannot both take the last call.
_ADMIT = """
INSERT INTO spent SELECT ?, 0, 0, 1 WHERE (SELECT total(calls) FROM spent WHERE at >= ?) < ?
"""


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_cost: Amount = 20
    max_tokens: Count | None = None
    max_agents: Count = 500


class Spent(Struct, frozen=True):
    cost_usd: float
    tokens: int
    calls: int


class Budget(Struct, kw_only=True):
    limits: Limits
    # Whether the user chose a limit on cost or tokens, which must then be kept or refused.
    needs_usage: bool
    # What was spent before this time does not count.
    since: int
    ledger: Path
    # Where the user sets the limits.
    user_config: Path
    _failure: str | None = None

    def spent(self) -> Spent:
        with self._opened() as ledger:
            cost, tokens, calls = ledger.execute(_SUM, [self.since]).fetchone()
        return Spent(round(cost, 6), int(tokens), int(calls))

    def admit_call(self) -> None:
        with self._opened() as ledger:
            most = min(self.limits.max_agents, 2**53)
            is_admitted = ledger.execute(_ADMIT, [now(), self.since, most]).rowcount
        if not is_admitted:
            raise self._out_of_calls()

    def charge(self, usage: ev.Usage) -> None:
        if (cost := usage.cost_usd) is None:
            cost = usage.input_tokens * ASSUMED_PRICE.input / 1e6
            cost += usage.output_tokens * ASSUMED_PRICE.output / 1e6
        row = [now(), cost, float(usage.input_tokens + usage.output_tokens)]
        try:
            with self._opened() as ledger:
                ledger.execute("INSERT INTO spent VALUES (?, ?, ?, 0)", row)
        except Paused as error:
            # The request is paid for, so its answer is kept. The next one is not made.
            self._failure = str(error)

    def reached(self, *, metered: bool) -> Paused | None:
        if self._failure:
            return Paused(SHARED_SPEND, self._failure)
        if self.needs_usage and not metered:
            return Paused(
                SHARED_SPEND,
                "The budget for MCP limits cost or tokens, and the backend reports none. The user"
                f" can limit it with max_agents alone, in {self.user_config}.",
            )
        try:
            spent, limits = self.spent(), self.limits
        except Paused as error:
            return error
        if spent.cost_usd >= limits.max_cost:
            amount = f"${spent.cost_usd:,.4f} of ${limits.max_cost:g}"
            return self._used_up(SHARED_SPEND, amount, "max_cost")
        if limits.max_tokens is not None and spent.tokens >= limits.max_tokens:
            amount = f"{spent.tokens:,} of {limits.max_tokens:,} tokens"
            return self._used_up(SHARED_SPEND, amount, "max_tokens")
        return None

    def require_some_left(self) -> None:
        if reached := self.reached(metered=True):
            raise reached
        if self.spent().calls >= self.limits.max_agents:
            raise self._out_of_calls()

    def _out_of_calls(self) -> Paused:
        return self._used_up(SHARED_CALLS, f"{self.limits.max_agents:,} calls", "max_agents")

    def _used_up(self, kind: str, amount: str, setting: str) -> Paused:
        return Paused(
            kind,
            f"The budget for all runs through MCP is used up ({amount}). Only the user can raise"
            f" it, with {setting} under [mcp] in {self.user_config}.",
        )

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            files.make_folder(self.ledger.parent)
            with closing(sqlite3.connect(self.ledger, 30, isolation_level=None)) as ledger:
                ledger.executescript(_SETUP)
                yield ledger
        except (sqlite3.Error, OSError) as error:
            raise Paused(
                SHARED_SPEND,
                f"The budget for MCP cannot be kept in {self.ledger}: {error}. The user must mend"
                " or remove that file.",
            ) from None
