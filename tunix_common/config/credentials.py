"""The keys that say who may call whom. They name files, so a run file never holds a secret."""

from typing import Self

from pydantic import model_validator

from tunix_common.config.base import LocalPath, Section


class Credentials(Section):
    """What a client needs in order to call a server."""

    token_file: LocalPath | None = None
    """A file whose first line is sent as a bearer token."""
    tls: bool | None = None
    """Whether to use TLS. It is on when any of the keys below is set."""
    ca: LocalPath | None = None
    """The authorities that may sign the server's certificate, in PEM. By default, public ones."""
    server_name: str | None = None
    """The name that the server's certificate must bear. By default, the host in its address."""
    certificate: LocalPath | None = None
    """The client's certificate, in PEM."""
    key: LocalPath | None = None
    """Its private key, in PEM, without a password."""

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.ca or self.server_name or self.certificate)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("give `certificate` and `key` together")
        if self.tls is False and self.uses_tls:
            raise ValueError("`ca`, `server_name` and `certificate` need TLS, but `tls` is false")
        return self


class TlsConfig(Section):
    """`network.tls`: the certificate that the run's services share, and how it is verified."""

    certificate: LocalPath
    """The certificate that each service presents, in PEM."""
    key: LocalPath
    """Its private key, in PEM, without a password."""
    ca: LocalPath | None = None
    """The authorities that may sign the services' certificates, in PEM. By default, public ones."""
    server_name: str | None = None
    """The name that every service's certificate bears. By default, the host in its address."""
    mutual: bool = False
    """Each caller, too, must present a certificate that `ca` has signed."""

    @model_validator(mode="after")
    def _mutual_has_ca(self) -> Self:
        if self.mutual and not self.ca:
            raise ValueError("`mutual` needs `ca`, which says whose certificates to accept")
        return self
