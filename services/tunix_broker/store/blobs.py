"""Where a run's bulk is kept: the bodies of its episodes, and its tasks.

Everything else in the store is small. These two are reached only by key, and never through a join,
so that `retention` can move them out of `run.db`.
"""

from collections.abc import Sequence
from typing import Protocol

from tunix_broker.store.database import Database


class Blobs(Protocol):
    """Bytes by key."""

    def put(self, key: int | str, content: bytes) -> None:
        """Does nothing if the key is there. The content must outlive the store's next commit."""

    def replace(self, key: int | str, content: bytes) -> None:
        """The key must hold the old content until the store's next commit, and then the new."""

    def get(self, key: int | str) -> bytes | None:
        """None if it has been deleted."""

    def size(self, keys: Sequence[int | str]) -> int:
        """Of all of these together, in bytes. It does not read them."""

    def delete(self, keys: Sequence[int | str]) -> None: ...


class TableBlobs:
    """Blobs in a table of `run.db`, so that each is committed with the row that refers to it."""

    def __init__(self, db: Database, table: str, key_column: str, content_column: str) -> None:
        self._db = db
        self._insert = (
            f"INSERT OR IGNORE INTO {table} ({key_column}, {content_column}) VALUES (?, ?)"
        )
        self._update = f"UPDATE {table} SET {content_column} = ? WHERE {key_column} = ?"
        self._select = f"SELECT {content_column} FROM {table} WHERE {key_column} = ?"
        self._size = f"SELECT length({content_column}) FROM {table} WHERE {key_column} = ?"
        self._delete = f"DELETE FROM {table} WHERE {key_column} = ?"

    def put(self, key: int | str, content: bytes) -> None:
        self._db.execute(self._insert, key, content)

    def replace(self, key: int | str, content: bytes) -> None:
        self._db.execute(self._update, content, key)

    def get(self, key: int | str) -> bytes | None:
        return self._db.value(self._select, key)

    def size(self, keys: Sequence[int | str]) -> int:
        return sum(self._db.value(self._size, key) for key in keys)

    def delete(self, keys: Sequence[int | str]) -> None:
        self._db.execute_many(self._delete, [(key,) for key in keys])
