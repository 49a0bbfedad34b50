"""What a request cost: by the user's prices, else by the list prices that genai-prices ships.

Unknown is None, never 0. A list price needs the model's whole name, give or take a date and a
gateway's or a cloud's prefix: a local fine-tune whose name merely starts like a vendor's model has
none. Nothing here uses the network.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from flowtape._recorder.journal import events as ev
from flowtape._recorder.platform.clock import SECOND
from flowtape._recorder.settings import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# Gateways serve these vendors' models through either API, under the vendors' names and prices.
_VENDORS = ("anthropic", "openai")
# Anyone can host these, so the name says nothing about the bill.
_OPEN_WEIGHTS = "gpt-oss"
_CONTEXT_SUFFIX = re.compile(r"\[\d+[km]\]$", re.IGNORECASE)
_SNAPSHOT_SUFFIX = re.compile(r"[-@](latest|20\d\d-?\d\d-?\d\d)$")
# What LiteLLM, OpenRouter, Vertex and a Bedrock ARN put before a vendor's name for a model.
_ROUTE_PREFIX = re.compile(
    r"^((anthropic|openai|openrouter|azure|azure_ai|vertex_ai|bedrock|converse|invoke|responses"
    r"|publishers|models|arn:aws[\w-]*:bedrock:[^/]*)/)+"
)
_BEDROCK_NAME = re.compile(r"(?:([a-z-]+)\.)?(?:anthropic|openai)\.(.+?)(?:-v\d+(?::\d+)?)?")
# Inference that is kept in one region costs this much more than global inference.
_REGION_PREMIUM = 1.1
# OpenAI asks that only for the models since GPT-5.4.
_NO_REGION_PREMIUM = re.compile(r"gpt-([34]|5(\.[1-3])?(-|$))|o\d")
_BEDROCK_PREMIUMS = {"global": 1.0, "us-gov": 1.2}
# These cost more than the standard price, so that price must not stand in for theirs.
_PREMIUM_TIERS = ("priority", "fast", "ultrafast")
# Both vendors' fee for a thousand searches, for the entries of the list that leave it out.
_SEARCH_FEE = 10.0


class _Rates(Struct, frozen=True):
    """US dollars per million tokens, and per thousand requests or searches."""

    input: float
    output: float
    cache_read: float | None
    cache_write: float | None
    cache_write_1h: float | None = None
    reasoning: float | None = None
    requests: float | None = None
    searches: float | None = None


class _Listing(Struct, frozen=True):
    """A model's entry in the price list, and the factor for where its name says that it runs."""

    model: "ModelInfo"
    premium: float = 1.0


def cost(request: ev.RequestMade, prices: Mapping[str, Price]) -> float | None:
    """Return the request's cost in US dollars, at the prices of the time when it started."""
    usage = request.usage
    if request.error and usage.complete and not (usage.input_tokens or usage.output_tokens):
        # The provider turned the request away, which is free whatever the model.
        return 0.0
    factor = _REGION_PREMIUM if _pays_for_region(request) else 1.0
    if own := own_price(request, prices):
        own_rates = _Rates(own.input, own.output, own.cache_read, own.cache_write)
        return _total(usage, own_rates, factor * _tier_factor(request))
    listing = _served_listing(request)
    if not (listing and (rates := _listed_rates(listing.model, request))):
        return None
    return _total(usage, rates, max(factor, listing.premium))


def vendors_cost(request: ev.RequestMade, prices: Mapping[str, Price]) -> float | None:
    """Return the cost of a request whose provider is not known, as `has_price` foresees it."""
    return cost(replace(request, provider=_VENDORS[0]), prices)


def own_price(request: ev.RequestMade, prices: Mapping[str, Price]) -> Price | None:
    """Return the user's price for the model that answered, else for the one that was asked."""
    served = request.response_model or request.model
    return _own_price(served, prices) or _own_price(request.model, prices)


def has_price(provider: str | None, model: str, prices: Mapping[str, Price]) -> bool:
    """Say whether requests to this model get a cost. Without a provider, try the vendors."""
    probe = ev.RequestMade(
        call=0, provider=provider or _VENDORS[0], model=model, usage=ev.Usage(), started=0, at=0
    )
    return cost(probe, prices) is not None


def provider_at(url: str) -> str | None:
    """Return the price list's name for the provider that serves this URL, if it knows one."""
    found = (name for name, entry in _providers().items() if re.match(entry.api_pattern, url))
    return next(found, None)


def without_context_suffix(model: str) -> str:
    """Drop the `[1m]` by which Claude Code asks for a long context; no API knows that name."""
    return _CONTEXT_SUFFIX.sub("", model)


def _pays_for_region(request: ev.RequestMade) -> bool:
    if request.provider == "openai":
        return bool(request.region) and not _NO_REGION_PREMIUM.match(request.model)
    return request.region == "us"


def _own_price(model: str, prices: Mapping[str, Price]) -> Price | None:
    if not prices:
        return None
    plain = without_context_suffix(model)
    return prices.get(model) or prices.get(plain) or prices.get(_SNAPSHOT_SUFFIX.sub("", plain))


def _total(usage: ev.Usage, rates: _Rates, factor: float) -> float:
    """Price each token once: a kind of token without a rate is priced as the kind it is part of."""
    write = _either(rates.cache_write, rates.input)
    fresh = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
    per_million = (
        fresh * rates.input
        + usage.cache_read_tokens * _either(rates.cache_read, rates.input)
        + (usage.cache_write_tokens - usage.cache_write_1h_tokens) * write
        + usage.cache_write_1h_tokens * _either(rates.cache_write_1h, write)
        + (usage.output_tokens - usage.reasoning_tokens) * rates.output
        + usage.reasoning_tokens * _either(rates.reasoning, rates.output)
    )
    fees = (rates.requests or 0) + usage.web_searches * _either(rates.searches, _SEARCH_FEE)
    return round(per_million * factor / 1e6 + fees / 1e3, 12)


def _either(rate: float | None, fallback: float) -> float:
    return fallback if rate is None else rate


def _listed_rates(model: "ModelInfo", request: ev.RequestMade) -> _Rates | None:
    if (listed := _listed_prices(model, request)) is None:
        return None
    # Long-context rates go by the size of one request, which a total of several does not show.
    size = 0 if request.aggregated else request.usage.input_tokens

    def rate(name: str) -> float | None:
        price = listed.get(name)
        if price is None:
            return None
        if not hasattr(price, "tiers"):
            return float(price)
        reached = [tier.price for tier in price.tiers if size > tier.start]
        return float(reached[-1] if reached else price.base)

    input_rate, output_rate = rate("input_mtok"), rate("output_mtok")
    if input_rate is None or output_rate is None:
        return None
    return _Rates(
        input_rate,
        output_rate,
        rate("cache_read_mtok"),
        rate("cache_write_mtok"),
        rate("cache_write_1h_mtok"),
        rate("output_reasoning_mtok"),
        rate("requests_kcount"),
        rate("web_searches_kcount"),
    )


def _listed_prices(model: "ModelInfo", request: ev.RequestMade) -> dict[str, Any] | None:
    """Return the prices for the request's day, tier and speed; None if the list lacks them."""
    when = datetime.fromtimestamp(request.started / SECOND, UTC)
    context = {"service_tier": request.service_tier or "", "speed": request.speed or ""}
    variants = [
        variant for variant in model.price_variants or () if variant.when.items() <= context.items()
    ]
    if not variants:
        # Anthropic's priority tier is capacity bought ahead, and counted at the standard prices.
        dearer_tier = request.service_tier in _PREMIUM_TIERS and "claude" not in model.id
        return None if dearer_tier or request.speed == "fast" else vars(model.get_prices(when))
    if all(variant.constraint and not variant.constraint.active(when) for variant in variants):
        # The list dates a variant from when it was added, which is later than it was first sold.
        return vars(model.get_prices(when)) | vars(variants[0].prices)
    return vars(model.get_prices(when, context))


def _tier_factor(request: ev.RequestMade) -> float:
    """Return what the request's tier and speed do to the list price, to do it to the user's."""
    if not (request.service_tier or request.speed) or not (listing := _served_listing(request)):
        return 1.0
    actual = _listed_rates(listing.model, request)
    standard = _listed_rates(listing.model, replace(request, service_tier=None, speed=None))
    return actual.output / standard.output if actual and standard and standard.output else 1.0


@cache
def _providers() -> "dict[str, Provider]":
    from genai_prices.data import providers

    return {provider.id: provider for provider in providers}


def _served_listing(request: ev.RequestMade) -> _Listing | None:
    """A server may answer with another model than the one that was asked for."""
    served = request.response_model or request.model
    # Bedrock answers under the vendor's name, but bills by the profile that was asked for.
    if (asked := _BEDROCK_NAME.fullmatch(_plain_name(request.model))) and (
        _SNAPSHOT_SUFFIX.sub("", asked[2]) == _SNAPSHOT_SUFFIX.sub("", served)
    ):
        served = request.model
    return _listing(request.provider, served)


@lru_cache(256)
def _plain_name(model: str) -> str:
    return _ROUTE_PREFIX.sub("", without_context_suffix(model).lower())


@cache
def _listing(provider: str, model: str) -> _Listing | None:
    if found := _listed_model(provider, without_context_suffix(model).lower()):
        return _Listing(found)
    if provider not in (*_VENDORS, "aws", "azure", "google"):
        return None
    name = _plain_name(model)
    bedrock = _BEDROCK_NAME.fullmatch(name)
    if not (found := _listed_model(_VENDORS[0], bedrock[2] if bedrock else name)):
        return None
    if not bedrock:
        return _Listing(found)
    if bedrock[1] != "us-gov" and (own := _providers()["aws"].find_model(name)):
        return _Listing(own)
    return _Listing(found, _BEDROCK_PREMIUMS.get(bedrock[1], _REGION_PREMIUM))


def _listed_model(provider: str, name: str) -> "ModelInfo | None":
    stem = _SNAPSHOT_SUFFIX.sub("", name)
    if provider in _VENDORS and name.startswith(_OPEN_WEIGHTS):
        return None
    providers = _providers()
    for seller in _VENDORS if provider in _VENDORS else providers.keys() & {provider}:
        for spelling in (name, stem):
            found = providers[seller].find_model(spelling, all_providers=list(providers.values()))
            names = (found.id, *_spellings(found.match)) if found else ()
            if any(_SNAPSHOT_SUFFIX.sub("", known.lower()) == stem for known in names):
                return found
    return None


def _spellings(clause: Any) -> Iterator[str]:
    """Yield the names that a price list entry's matching rule spells out."""
    for field, value in vars(clause).items():
        if field == "or_":
            for alternative in value:
                yield from _spellings(alternative)
        elif field in ("equals", "starts_with"):
            yield value
