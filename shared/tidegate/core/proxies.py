"""The proxy policy, for calls to models and webhooks. Alibaba Cloud's services are reached directly."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import SplitResult, urlsplit

from tidegate.core.errors import ConfigError


def proxy_for(url: str, environ: Mapping[str, str]) -> str | None:
    """Follows HTTPS_PROXY, HTTP_PROXY and NO_PROXY, in either case. Loopback never goes through a proxy."""

    def setting(variable: str) -> str:
        return environ.get(variable) or environ.get(variable.upper(), "")

    address = urlsplit(url)
    variable = f"{address.scheme}_proxy"
    proxy = setting(variable)
    if not proxy or is_loopback(url):
        return None
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    if proxy_bypass_environment(address.netloc, {"no": setting("no_proxy")}):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if web_address(proxy) is None:
        raise ConfigError(f"{variable.upper()} is not an HTTP proxy; write it like http://host:port.")
    return proxy


@lru_cache
def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def web_address(text: str) -> SplitResult | None:
    """None unless the text is a usable HTTP or HTTPS address."""
    try:
        address = urlsplit(text)
        usable = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        return None
    return address if usable and text.isprintable() and " " not in text else None
