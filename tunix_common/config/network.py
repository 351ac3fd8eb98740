"""The `network` section: where the services find each other, and who may call them."""

from typing import Self

from pydantic import Field, model_validator

from tunix_common.config.base import Address, Addresses, LocalPath, Section
from tunix_common.config.credentials import TlsConfig

EVERY_INTERFACE = ("0.0.0.0", "[::]")
"""The hosts with which a server listens on all of its machine's addresses."""


class NetworkConfig(Section):
    """The `network` section: the services' addresses, and the credentials between them."""

    broker: Address = "127.0.0.1:7400"
    """The broker's address. `tunixctl train` chooses this and the next five itself."""
    trainer: Address = "127.0.0.1:7401"
    """The trainer's address. With several `train.hosts`, that of host 0."""
    coordinator: Address | None = None
    """Where the trainer's hosts meet, for `jax.distributed`. By default, port 8476 of `trainer`."""
    samplers: Addresses = Field(default_factory=lambda: ["127.0.0.1:7402"])
    """The samplers' addresses."""
    teachers: Addresses = Field(default_factory=lambda: ["127.0.0.1:7404"])
    """The teachers' addresses, in a run that has `train.teacher`."""
    environments: dict[str, Addresses] = Field(default_factory=dict)
    """The hosts of each environment that has a `class`. By default, loopback from port 7410 up."""
    token_file: LocalPath | None = None
    """The token that every call must carry. By default the run makes one, in `RUN_DIR/token`."""
    tls: TlsConfig | None = None
    """Encrypts the calls between services. With `mutual`, the run makes no token of its own."""
    insecure: bool = False
    """Asks callers for no credential, on any address. Whoever can reach a service can use it."""

    @property
    def uses_run_token(self) -> bool:
        """Whether the run makes its own token, because nothing here says who may call."""
        return not (self.token_file or self.insecure or (self.tls and self.tls.mutual))

    @model_validator(mode="after")
    def _open_or_guarded(self) -> Self:
        if self.insecure and (self.token_file or (self.tls and self.tls.mutual)):
            raise ValueError(
                "`insecure` lets anyone in, so leave out `token_file` and `tls.mutual`"
            )
        return self
