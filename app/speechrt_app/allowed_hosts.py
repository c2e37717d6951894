"""The names by which a browser may call a server that has no key.

A site can point its own name at 127.0.0.1. The browser then takes this server for a part of that site, and lets the
site's pages use it. Only the name in `Host` gives such a request away.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable, Mapping

from speechrt.errors import InputError

#: PowerShell is the one common program whose user agent begins like a browser's.
_BROWSER_AGENT = re.compile(r"Mozilla/(?!.*PowerShell)")
#: Some browsers let a page change the user agent of a request, but none lets it write these headers.
_BROWSER_HEADERS = ("origin", "referer", "sec-fetch-site")


class AllowedHosts:
    """Allows `localhost`, every IP address and the given names. Programs other than browsers may use any name."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {"localhost"}
        for name in names:
            if not re.fullmatch(r"[\w.-]+(:\d+)?", name, re.ASCII):
                raise InputError(f"--allow-host {name!r} is not a host's name; give one such as tts.example.com")
            self._names.add(_bare_name(name))

    def check(self, headers: Mapping[str, str], is_websocket: bool = False) -> None:
        """Raises `InputError` if a browser called by a foreign name. The headers' names are in lower case."""
        name = _bare_name(headers.get("host", "localhost"))
        is_allowed = name in self._names or name.endswith(".localhost") or _is_address(name)
        if not is_allowed and _is_from_browser(headers, is_websocket):
            raise InputError(
                f"a browser may not call this server as {name[:100]!r}; use localhost, or give the server a key or "
                "that name with --allow-host"
            )


def _bare_name(host: str) -> str:
    return re.sub(r":\d*$", "", host).lower().strip("[].")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_from_browser(headers: Mapping[str, str], is_websocket: bool) -> bool:
    # Libraries such as websocket-client send an origin and no user agent. A page cannot take a WebSocket's away.
    if is_websocket and "user-agent" not in headers:
        return False
    return bool(_BROWSER_AGENT.match(headers.get("user-agent", ""))) or any(key in headers for key in _BROWSER_HEADERS)
