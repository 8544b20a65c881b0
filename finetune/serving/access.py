"""Who may use the server: the bearer token, and the checks that keep other sites' pages out."""

import ipaddress
import secrets
from dataclasses import dataclass, field

from fastapi import HTTPException
from starlette.datastructures import Headers

from finetune.utils.web import strip_port


@dataclass(frozen=True)
class Access:
    """The rules for requests.

    A page in the user's browser can reach a server on loopback, and can read its answers by pointing its own domain
    at 127.0.0.1 (DNS rebinding). The Host and Origin headers give such a page away. So does its lack of the token.

    Attributes:
        token: The bearer token that requests need, if any.
        is_loopback: Whether the server listens only on a loopback address.
        allowed_hosts: The names by which the server is reached, besides localhost and IP addresses, in lower case.
    """

    token: str | None = field(default=None, repr=False)
    is_loopback: bool = True
    allowed_hosts: frozenset[str] = frozenset()

    def check_site(self, headers: Headers) -> None:
        """Refuse a request that is addressed to an unknown name, or that another site's page has made."""
        host = headers.get("host", "")
        name = strip_port(host)
        checks_host = bool(self.allowed_hosts) or (self.is_loopback and self.token is None)
        if checks_host and not self._is_own_name(name):
            raise HTTPException(403, f"This server is not known as {name!r}. To allow that, give it --allowed_hosts.")

        origin = headers.get("origin")
        if origin is None or self.token is not None:
            return
        _, _, origin_host = origin.partition("://")
        if origin_host.lower() != host.lower() and strip_port(origin_host) not in self.allowed_hosts:
            raise HTTPException(
                403, f"Pages from {origin!r} are refused. If that is your proxy, add its name to --allowed_hosts."
            )

    def check_token(self, given: str) -> None:
        """Refuse a wrong token, in a time that does not depend on how much of it is right."""
        if self.token is not None and not secrets.compare_digest(given.encode(), self.token.encode()):
            message = "The token is missing or wrong. Send it in the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _is_own_name(self, name: str) -> bool:
        if name == "localhost" or name in self.allowed_hosts:
            return True
        try:
            ipaddress.ip_address(name.strip("[]"))  # an address involves no DNS, so it cannot be rebound
        except ValueError:
            return False
        return True
