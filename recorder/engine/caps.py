"""The caps on a run. They count live work over all of its attempts; reused results are free."""

from msgspec.structs import replace

from flowtape._recorder.backends.contract import ALIASES, Backend
from flowtape._recorder.engine.delegation import SharedBudget
from flowtape._recorder.engine.errors import Paused
from flowtape._recorder.journal import events as ev
from flowtape._recorder.journal.model import Attempt, Call, Run, Tally
from flowtape._recorder.settings import Settings
from flowtape._recorder.text import count, dollars

# The kinds of pause for a cap that cannot be kept: for want of a price, or of token counts.
UNPRICED, UNMETERED = "unpriced", "unmetered"
# Commands are free under every cap. This only ends a loop that runs nothing else for ever.
MOST_COMMANDS = 10_000


class Caps:
    def __init__(self, run: Run, shared: SharedBudget | None = None) -> None:
        self._attempt = run.latest
        self._shared = None if run.latest.dry else shared
        self._settings = run.latest.started.settings
        limits = (self._settings.max_tokens, self._settings.max_cost, self._shared)
        self._limits_spending = limits != (None, None, None)
        earlier = [each for each in run.own_attempts[:-1] if not each.dry]
        self.calls = sum(_counts_for_max_agents(call) for each in earlier for call in each.calls)
        # Whether a model has answered and the server has not said how many tokens that took.
        self.unmetered = False
        # By call, what tries in flight have spent and not yet recorded.
        self.estimates: dict[int, ev.Usage] = {}
        self._commands = 0
        self._spent_before = Tally.of(each.spent for each in earlier)
        self._repriced = sum(_extra_cost_at_new_prices(each, self._settings) for each in earlier)
        self._spent_before.priced_usd += self._repriced
        self._unpriced_before = _model_without_price(earlier, self._settings)

    @property
    def spent(self) -> Tally:
        return Tally.of([self._spent_before, self._attempt.spent])

    def admit_call(self) -> None:
        """Count one more live agent, or pause."""
        if self.calls >= (most := self._settings.max_agents):
            started = count(self.calls, "agent")
            raise Paused(
                "max_agents", f"The run has started {started}, and --max-agents is {most:,}."
            )
        self.admit_try()
        if self._shared:
            self._shared.admit_call()
        self.calls += 1

    def admit_command(self) -> None:
        if self._commands >= MOST_COMMANDS:
            raise Paused(
                "max_commands",
                f"The attempt has run {MOST_COMMANDS:,} commands. A resume may run as many more.",
            )
        self._commands += 1

    def priced(self, request: ev.RequestMade) -> ev.RequestMade:
        usage = request.usage
        if (
            request.stop
            and not (usage.input_tokens or usage.output_tokens)
            and usage.cost_usd is None
        ):
            self.unmetered = True
            # No answer is free, so a server's zeros mean that it does not count.
            request.usage = replace(usage, complete=False)
        if usage.cost_usd is None:
            from flowtape._recorder.prices import cost

            price = cost(request, self._settings.prices)
            request.usage = replace(request.usage, cost_usd=price)
        return request

    def charge(self, usage: ev.Usage) -> None:
        """The run's own spending is in its journal. Only a shared budget has to be told."""
        if self._shared:
            self._shared.charge(usage)

    def admit_try(self) -> None:
        if self._limits_spending and (reached := self.reached()):
            raise reached

    def reached(self) -> Paused | None:
        """Return the cap on spending that is used up, with any overshoot by calls in flight."""
        spent = Tally.of([self._spent_before, self._attempt.spent, *self.estimates.values()])
        tokens, most = self._settings.max_tokens, self._settings.max_cost
        if self._attempt.dry:
            return None
        if tokens is not None and spent.tokens >= tokens:
            over = f"{spent.tokens - tokens:,} over"
            return Paused(
                "max_tokens",
                f"The run has used {spent.tokens:,} tokens, {over} --max-tokens {tokens:,}.",
            )
        if most is not None and spent.priced_usd >= most:
            over = f"{dollars(spent.priced_usd - most)} over"
            cost = dollars(spent.priced_usd) + " at the prices now set" * bool(self._repriced)
            return Paused(
                "max_cost",
                f"The run has cost {cost}, {over} --max-cost {most:g}.",
            )
        if self.unmetered and (tokens, most) != (None, None):
            return Paused(
                UNMETERED,
                "--max-tokens and --max-cost cannot be kept: the server reports no usage."
                " Limit the run with --max-agents, and drop those caps with `none`.",
            )
        if most is not None and not self._attempt.spent.priced:
            return Paused(
                UNPRICED,
                f"--max-cost cannot be kept: a model without a price answered. {PRICE_HINT}",
            )
        if model := self._unpriced_before:
            return Paused(
                UNPRICED,
                f"--max-cost cannot be kept: an earlier attempt used the model {model!r}, which"
                f" has no price. {PRICE_HINT}",
            )
        return self._shared.reached(metered=not self.unmetered) if self._shared else None


PRICE_HINT = 'Give it one under [prices."MODEL"] in flowtape.toml, or use --max-tokens.'


def check_enforceable(backend: Backend, model: str | None, settings: Settings) -> None:
    """Pause rather than run under a cap that could never be reached."""
    if backend.placeholder:
        return
    if not backend.metered and settings.caps_usage:
        raise Paused(
            UNMETERED,
            f"The {backend.name} backend reports no tokens, so --max-tokens, --max-cost and"
            " --budget cannot be kept. Use --max-agents.",
        )
    # A coding client resolves an alias itself, so the price is checked after its first request.
    chosen_later = backend.tools == "reported" and model in (None, *ALIASES)
    if settings.max_cost is not None and not chosen_later:
        from flowtape._recorder.prices import has_price

        if not (model and has_price(backend.provider, model, settings.prices)):
            which = f"the model {model!r} has no price" if model else "no --model is named"
            raise Paused(UNPRICED, f"--max-cost cannot be kept: {which}. {PRICE_HINT}")


def _extra_cost_at_new_prices(attempt: Attempt, settings: Settings) -> float:
    """Return how much dearer an earlier attempt is at the prices now set than its journal says.

    It may have had no price, or one from a project that may not satisfy --max-cost.
    """
    if settings.max_cost is None:
        return 0
    if attempt.spent.priced and attempt.started.settings.prices == settings.prices:
        return 0
    from flowtape._recorder.prices import cost

    requests = (request for call in attempt.calls for request in call.requests)
    pairs = ((cost(each, settings.prices) or 0, each.usage.cost_usd or 0) for each in requests)
    return sum(max(now - then, 0) for now, then in pairs)


def _model_without_price(attempts: list[Attempt], settings: Settings) -> str | None:
    """Return a model whose requests in these attempts --max-cost still cannot count."""
    if settings.max_cost is None or all(each.spent.priced for each in attempts):
        return None
    from flowtape._recorder.prices import cost

    requests = (each for attempt in attempts for call in attempt.calls for each in call.requests)
    for request in requests:
        if not Tally.of([request.usage]).priced and cost(request, settings.prices) is None:
            return request.response_model or request.model
    return None


def _counts_for_max_agents(call: Call) -> bool:
    """A call that only met a used-up quota or a failed login does not count for --max-agents."""
    if call.continued and call.tries[0].started.activity:
        # It re-attached to a call that has been counted.
        return False
    if call.cancelled and call.cancelled.reason == "paused":
        is_with_a_worker = (
            call.tries and call.tries[-1].started.activity and not call.tries[-1].failed
        )
        return call.usage.tokens > 0 or bool(is_with_a_worker)
    # One without a try was refused, as by a cap inside Claude Code, and started no agent.
    return bool(call.tries) and call.is_agent
