"""Proxies and certificates, which are the same for every model and for HTTP agents."""

import os
import ssl
import urllib.request
from functools import cache
from urllib.parse import urlsplit

import aiohttp
import certifi

from evalmatrix.errors import InputError
from evalmatrix.secrets import remember_settings

# The last is litellm's, and may also be true or false.
_BUNDLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "SSL_VERIFY",
)


def proxy_for(url: str) -> str | None:
    # Once, here: aiohttp's `trust_env` looks it up on a thread for every request, and sends .netrc passwords too.
    parts = urlsplit(url)
    if parts.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy:
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    remember_settings(proxy)
    if not proxy.lower().startswith(("http://", "https://")):
        raise InputError(
            f"the proxy {_shown(proxy)} is not an HTTP proxy: name one in HTTPS_PROXY, "
            f"or add {parts.hostname} to NO_PROXY"
        )
    return proxy


def tls_for(url: str) -> ssl.SSLContext | bool:
    """The `ssl` argument of a request. Loading certificates takes time, which a plain address is spared."""
    if not url.lower().startswith("https:"):
        return True
    if os.environ.get("SSL_VERIFY", "").lower() == "false":
        return False
    named = {name: os.environ.get(name, "") for name in _BUNDLES}
    return _context(tuple((name, path) for name, path in named.items() if path.lower() not in ("", "true")))


@cache
def _context(bundles: tuple[tuple[str, str], ...]) -> ssl.SSLContext:
    """The system's authorities, certifi's (some builds of Python have no others), and the bundles that are named."""
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    for name, path in bundles:
        try:
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        except OSError as error:
            raise InputError(f"cannot read the certificates in {path}, which {name} names: {error.strerror}") from None
    return context


def through(origin: str, proxy: str | None) -> str:
    return f"{origin} through the proxy {_shown(proxy)}" if proxy else origin


def proxy_refusal(status: int, origin: str, proxy: str | None) -> str | None:
    """Why the request was never passed on, if the response is the proxy's own."""
    if status != 407:
        return None
    return f"cannot reach {through(origin, proxy)}: the proxy wants a login (HTTP 407), as http://USER:PASSWORD@HOST"


def never_reached(error: BaseException, origin: str, proxy: str | None) -> str | None:
    """Why the request was never sent. None if the error may have come later."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        if refusal := proxy_refusal(error.status, origin, proxy):
            return refusal
        cause = f"the proxy answers HTTP {error.status}"
    elif isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", error.certificate_error)
        cause = f"its certificate is not trusted ({why}). Name your authority's file in SSL_CERT_FILE"
    elif isinstance(error, aiohttp.ClientConnectorError):
        is_down = isinstance(error.os_error, ConnectionRefusedError) and not proxy
        cause = "nothing listens there. Start the service, or check its port" if is_down else str(error.os_error)
    else:
        return None
    return f"cannot reach {through(origin, proxy)}: {cause}"


def _shown(proxy: str) -> str:
    """Without its login."""
    scheme, _, rest = proxy.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].rstrip('/')}"
