"""What every HTTP client here must get right: certificates, proxies and Retry-After."""

import ipaddress
import math
import ssl
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import TypedDict
from urllib.parse import urlsplit


class ClientOptions(TypedDict):
    verify: ssl.SSLContext
    proxy: str | None
    trust_env: bool


def client_options(
    url: str, certificate: str = "", client_certificate: str = "", client_key: str = ""
) -> ClientOptions:
    """Return the arguments for an httpx2 client of this URL. OSError means a bad certificate."""
    import httpx2

    if not url.startswith("https:"):
        # Loading certificates is slow, and plain HTTP needs none. This context trusts no one.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    else:
        context = (
            ssl.create_default_context(cafile=certificate)
            if certificate
            else httpx2.create_ssl_context()
        )
        if client_certificate:
            context.load_cert_chain(client_certificate, client_key or None)
    # Left to itself, httpx2 sets up every proxy in the environment, and fails on an unused one.
    return {"verify": context, "proxy": proxy_for(url), "trust_env": False}


def proxy_for(url: str) -> str | None:
    """Return the proxy that the environment names for this URL. This machine needs none."""
    from urllib.request import getproxies

    if is_loopback(url):
        return None
    parts, proxies = urlsplit(url), getproxies()
    port = parts.port or (443 if parts.scheme == "https" else 80)
    exempt = (entry.strip().lower() for entry in proxies.get("no", "").split(","))
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or any(_covers(entry, parts.hostname or "", port) for entry in exempt if entry):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, host: str, port: int) -> bool:
    """Say whether an entry of NO_PROXY names this host, its domain or its network."""
    with suppress(ValueError):
        network = ipaddress.ip_network(entry, strict=False)
        return ipaddress.ip_address(host) in network
    name = entry.rpartition("://")[2].rstrip("/").removesuffix(f":{port}").strip("[]").lstrip("*.")
    return entry == "*" or host == name or host.endswith(f".{name}")


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def retry_after(headers: Mapping[str, str], now: float) -> float | None:
    """Return the seconds that a response's headers ask to wait, if they do."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) / per_second
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    try:
        moment = parsedate_to_datetime(headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return None
    return max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - now, 0.0)
