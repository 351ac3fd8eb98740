"""The `episodes` section: how long episodes stay on the broker's disk, and where they go then."""

from typing import Self

from pydantic import PositiveInt, model_validator

from tunix_common.config.base import Location, Section


class EpisodesConfig(Section):
    """The `episodes` section. By default, every episode stays in the run folder."""

    keep_steps: PositiveInt | None = None
    """Episodes leave the run folder once they are this many steps old, and no restart needs them.
    Their figures stay. With null, all are kept."""
    archive: Location | None = None
    """Where they go, as Parquet files: a folder or `gs://`. Without it, they are dropped."""

    @model_validator(mode="after")
    def _archive_is_usable(self) -> Self:
        if self.archive and "://" in self.archive and not self.archive.startswith("gs://"):
            raise ValueError(
                f"`archive` must be a folder or begin with gs://, found {self.archive}"
            )
        if self.archive and not self.keep_steps:
            raise ValueError("`archive` needs `keep_steps`, which says when an episode goes there")
        return self
