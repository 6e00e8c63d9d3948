"""Who may use `serve`: anyone on this machine, or whoever has its key."""

import hmac
import ipaddress
import os

from ...core.errors import UsageError
from ...core.scrubbing import remember
from ...rollout.gateway.request import Refused


def required_key(host: str, variable: str | None) -> str | None:
    """The key in `variable`. Only a loopback address does without one."""
    if variable is None:
        if not _is_loopback(host):
            raise UsageError(
                f"Other machines could reach {host!r}, so it needs a key. "
                "Put one in an environment variable, and give --api-key-variable NAME."
            )
        return None
    if not (key := os.environ.get(variable, "").strip()):  # Its name is not shown, as it may be the key itself.
        raise UsageError("The variable that --api-key-variable names is unset or empty. Give its name, without a $.")
    remember(key)
    return key


def check_key(given: str | None, key: str | None) -> None:
    if key and not hmac.compare_digest(os.fsencode(given or ""), os.fsencode(key)):
        raise Refused("The API key is missing or wrong.", 401)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
