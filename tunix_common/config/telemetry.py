"""The `telemetry` section."""

from typing import Literal

from pydantic import Field, PositiveInt

from tunix_common.config.base import Section


class WandbConfig(Section):
    """`telemetry.wandb`: the Weights & Biases run that the broker logs to."""

    project: str
    """The project that the run is logged to."""
    entity: str | None = None
    """The team or user that owns the project."""
    name: str | None = None
    """The run's name. By default, its folder's."""


class TelemetryConfig(Section):
    """The `telemetry` section: what the services record, and where it is exported."""

    enabled: bool = True
    """Collects spans, attributes idle time and exports metrics."""
    max_spans: PositiveInt = 200_000
    """How many of the services' latest spans are kept. An episode's own stay with the episode."""
    metrics_host: str = "127.0.0.1"
    """The interface on which each service offers Prometheus metrics. It asks for no credential."""
    metrics_port: int | None = Field(default=0, ge=0, le=65535)
    """Their port, which services on one machine cannot share. 0 takes a free one, listed in
    `RUN_DIR/prometheus.json`. null offers none."""
    tensorboard: bool = True
    """Writes TensorBoard events into `RUN_DIR/tensorboard`."""
    wandb: WandbConfig | None = None
    """Also logs to Weights & Biases. Needs the `wandb` extra."""
    log_format: Literal["auto", "text", "json"] = "auto"
    """`auto` is JSON for a service that runs by itself in a container, and otherwise text."""
