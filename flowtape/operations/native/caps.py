"""Answers the mod's questions: which caps the user has set, and what requests cost.

A project's flowtape.toml has no say, since the model that is being capped can write to it. Claude
Code takes variables from a project's settings, so one can only lower a cap in the user's file.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from flowtape._recorder import prices
from flowtape._recorder.backends import messages
from flowtape._recorder.context import Context
from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import now
from flowtape._recorder.settings import NO_CAP, Price, Settings
from flowtape.operations.native import client_files
from flowtape.operations.settings import config_files
from flowtape.operations.settings.project_settings import lower_limits

TOKEN_KINDS = (
    *("input_tokens", "output_tokens"),
    *("cache_read_input_tokens", "cache_creation_input_tokens"),
)
# Enough to reach the dearest tier of any price.
PROBE_TOKENS = 10_000_000


class Caps(Struct, rename="camel", kw_only=True):
    """The caps on a run, and what its earlier launches have used of them."""

    max_agents: int | None
    max_cost: float | None
    agents: int = 0
    cost: float = 0
    model_without_price: str | None = None
    # By setting: what the user does to go on.
    remedies: dict[str, str] = {}


class Request(Struct):
    """The model that was asked for, and Anthropic's `usage` with the model that answered."""

    model: str
    usage: dict[str, Any]


class Priced(Struct, rename="camel", kw_only=True):
    cost: float
    # The whole run by its transcripts. They lag, but have the fees that the mod is not told of.
    recorded: float
    model_without_price: str | None
    # By model and kind of token: the most that one token can cost, before those fees.
    ceilings: dict[str, dict[str, float]]


def caps_of(context: Context, session: str, run_id: str) -> Caps:
    # A mistake in another variable must not cost the cap.
    names = ("FLOWTAPE_MAX_AGENTS", "FLOWTAPE_MAX_COST")
    variables = config_files.from_variables({n: context.environment.get(n, "") for n in names})
    own = config_files.from_user(context)
    lowered = lower_limits(own, variables)
    own |= lowered
    # Its default is no choice of the user's, and the client has the same one.
    most = own.get("max_agents", NO_CAP)
    caps = Caps(max_agents=None if most == NO_CAP else most, max_cost=own.get("max_cost"))
    if caps.max_agents is None and caps.max_cost is None:
        return caps
    caps.remedies["prices"] = f'give it one under [prices."MODEL"] in {context.user_config}'
    for name in ("max_agents", "max_cost"):
        caps.remedies[name] = (
            f"start Claude Code again with --continue and a higher FLOWTAPE_{name.upper()}"
            if name in lowered
            else f"raise {name} in {context.user_config}"
        )
    caps.agents, requests = _recorded(context, session, run_id)
    caps.cost, caps.model_without_price = _total(requests, own_prices(context))
    return caps


def price(
    context: Context, session: str, run_id: str, requests: Sequence[Request], models: Sequence[str]
) -> Priced:
    """`models` get a ceiling even if none of their requests has ended yet."""
    own = own_prices(context)
    cost, unpriced = _total([billed for each in requests for billed in _billed(each)], own)
    recorded = _total(_recorded(context, session, run_id)[1], own)[0]
    ahead = (Request(each, {"model": each}) for each in models)
    # Without a ceiling, an agent waits to hear that its model has no price.
    by_model = {each.model: each for each in ahead if _total(_billed(each), own)[1] is None}
    by_model |= {each.usage.get("model") or each.model: each for each in requests}
    ceilings = {model: _ceilings(each, own) for model, each in by_model.items()}
    return Priced(cost=cost, recorded=recorded, model_without_price=unpriced, ceilings=ceilings)


def own_prices(context: Context) -> dict[str, Price]:
    table = config_files.from_user(context).get("prices", {})
    return msgspec.convert({"prices": table}, Settings).prices


def _recorded(context: Context, session: str, run_id: str) -> tuple[int, list[ev.RequestMade]]:
    """Return how many calls the client's files say have run, and their requests."""
    run = client_files.earlier_run(context, session, run_id)
    calls = [call for each in (run.launches if run else ()) for call in each.client_calls]
    tries = (each for call in calls for each in call.tries)
    return sum(bool(call.tries) for call in calls), [
        made for each in tries for made in each.requests
    ]


def _billed(request: Request) -> list[ev.RequestMade]:
    made = ev.RequestMade(
        call=0,
        provider="anthropic",
        model=request.model,
        response_model=request.usage.get("model"),
        usage=messages.usage_of(messages.counts_in(request.usage)),
        started=now(),
        at=now(),
    )
    return messages.billed_requests(made, request.usage)


def _total(
    requests: Sequence[ev.RequestMade], own: Mapping[str, Price]
) -> tuple[float, str | None]:
    """Return the cost of those that have a price, and the model of one that has none."""
    costs = [(each.response_model or each.model, prices.cost(each, own)) for each in requests]
    unpriced = next((model for model, cost in costs if cost is None), None)
    return sum(cost or 0 for _, cost in costs), unpriced


def _ceilings(like: Request, own: Mapping[str, Price]) -> dict[str, float]:
    def cost_of(**counts: Any) -> float:
        named = {name: value for name, value in like.usage.items() if isinstance(value, str)}
        return _total(_billed(Request(like.model, named | counts)), own)[0]

    # The size of the input decides the tier of every kind.
    base = cost_of(input_tokens=PROBE_TOKENS)
    probes = {kind: {"input_tokens": PROBE_TOKENS} for kind in TOKEN_KINDS}
    for kind, probe in probes.items():
        probe[kind] = probe.get(kind, 0) + PROBE_TOKENS
    probes["cache_creation_input_tokens"]["ephemeral_1h_input_tokens"] = PROBE_TOKENS
    return {kind: (cost_of(**probe) - base) / PROBE_TOKENS for kind, probe in probes.items()}
