"""Distinguishes a server that refuses our credentials from one that is down.

An outage is waited out, for as long as it takes. A refusal needs a person, so it must end in an
error. gRPC reports a failed TLS handshake as an outage, often with no more than "Socket closed".
"""

import math
import re
import socket
import ssl
import time

import grpc

from tunix_common.config import Credentials
from tunix_common.errors import InputError
from tunix_common.rpc.auth.secrets import client_context

PATIENCE_SECONDS = 10.0
"""How long refusals are retried. A rotated credential never reaches both sides at once."""
_QUIET_SECONDS = 5.0
_PROBE_SECONDS = 3.0


def is_refusal(error: BaseException) -> bool:
    return (
        isinstance(error, grpc.aio.AioRpcError) and error.code() == grpc.StatusCode.UNAUTHENTICATED
    )


class Refusals:
    """Tracks for how long one peer has kept refusing our credentials.

    Refusals are `ongoing` until a few seconds pass without one. They are `lasting` once they have
    gone on for PATIENCE_SECONDS, and the caller should then give up with `error`.
    """

    def __init__(self) -> None:
        self.cause = ""
        self._first = self._last = -math.inf

    def note(self, error: grpc.aio.AioRpcError) -> None:
        if not self.ongoing:
            self._first = time.monotonic()
        self._last = time.monotonic()
        self.cause = (error.details() or "no cause was given")[:300].rstrip(".")

    @property
    def ongoing(self) -> bool:
        return time.monotonic() - self._last < _QUIET_SECONDS

    @property
    def lasting(self) -> bool:
        return self.ongoing and self._last - self._first >= PATIENCE_SECONDS

    def error(self, peer: str, cure: str) -> InputError:
        return InputError(f"No access to {peer}: {self.cause}. {cure}")


def explain_handshake(
    address: str, host: str, credentials: Credentials, details: str
) -> str | None:
    """Says why the TLS handshake fails, or None if the server may just be down. It blocks.

    `host` is the name that the certificate must bear, and `details` is what gRPC said.
    """
    if found := re.search(r"CERTIFICATE_VERIFY_FAILED(?:: ([\w -]+))?", details):
        authority = credentials.ca or "the public authorities"
        cause = f" ({found[1]})" if found[1] else ""
        return f"its certificate cannot be verified with {authority}{cause}"
    if re.search(r"Hostname Verification|is not in peer certificate", details):
        return f"its certificate does not bear the name {host}"
    if "WRONG_VERSION_NUMBER" in details:
        return "it does not speak TLS"
    if "ALPN" in details or "NO_APPLICATION_PROTOCOL" in details:
        return "it speaks TLS, but does not offer HTTP/2 (`h2`, by ALPN)"
    if "Connection refused" in details:
        return None
    probe = _Probe(address, host, credentials)
    if not credentials.uses_tls:
        return "it speaks only TLS" if probe.speaks_tls() else None
    if not probe.refuses_certificate():
        return None
    if credentials.certificate:
        return f"it does not accept the client certificate {credentials.certificate}"
    return "it needs a client certificate"


class _Probe:
    """Makes trial TLS handshakes, to find out why gRPC's own failed.

    They send no token and no request, so they need not verify the server.
    """

    def __init__(self, address: str, host: str, credentials: Credentials) -> None:
        ip, _, port = address.rpartition(":")
        self._address = (ip.strip("[]"), int(port))
        self._host = host
        self._credentials = credentials

    def speaks_tls(self) -> bool:
        failure = self._try()
        return failure is None or "ALERT" in failure

    def refuses_certificate(self) -> bool:
        failure = self._try(read=True)
        if failure != "closed after the handshake":
            return bool(re.search("ALERT.*(CERTIFICATE|UNKNOWN_CA|HANDSHAKE)", failure or ""))
        # A gRPC server that rejects a client certificate hangs up without an alert, but so does a
        # proxy whose backend is down. Under TLS 1.2 the rejection comes within the handshake, which
        # tells the two apart. The last try rules out a server that was only restarting.
        older = self._try(version=ssl.TLSVersion.TLSv1_2)
        return bool(older and "VERSION" not in older and self._try(read=True) == failure)

    def _try(
        self, *, read: bool = False, version: ssl.TLSVersion = ssl.TLSVersion.MAXIMUM_SUPPORTED
    ) -> str | None:
        """Says how a connection failed, if it did."""
        closed = "closed in the handshake"
        try:
            context = client_context(self._credentials)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            context.maximum_version = version
            with (
                socket.create_connection(self._address, _PROBE_SECONDS) as plain,
                context.wrap_socket(plain, server_hostname=self._host) as secure,
            ):
                closed = "closed after the handshake"
                return closed if read and not secure.recv(1) else None
        except (TimeoutError, InputError, ValueError):
            return "no answer"
        except OSError as error:
            reason = getattr(error, "reason", None) or ""
            return reason if "ALERT" in reason else closed
