"""The SQLite index that bounds a folder's size, for all the processes that write to it.

Only writers use the index, since a lookup just tries the file. A row is committed before its file
is written, and a file is deleted before its row, so a killed writer leaves no uncounted file. A
power cut can leave files that have no row, so writers sweep a subfolder now and then.
"""

import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import orjson

from aioinfer.base.units import GIB
from aioinfer.runner.disk.folder import BUCKETS, Folder

_FILE = "index.sqlite3"
_VERSION = 1
_LOCK_SECONDS = 30
_PROTECTED_SHARE = 0.8
_PROTECTED_NS = 24 * 3600 * 10**9
_SCHEMA = (
    """CREATE TABLE records (
        name TEXT PRIMARY KEY, namespace BLOB, nbytes INT, used_at INT, is_protected INT
    ) WITHOUT ROWID""",
    "CREATE INDEX eviction_order ON records (is_protected, used_at)",
    # The totals are kept up to date, so that nothing ever has to read all rows.
    "CREATE TABLE totals (nbytes INT, protected_bytes INT)",
    "INSERT INTO totals VALUES (0, 0)",
    """CREATE TRIGGER on_insert AFTER INSERT ON records BEGIN
        UPDATE totals SET nbytes = nbytes + new.nbytes,
            protected_bytes = protected_bytes + new.nbytes * new.is_protected;
    END""",
    """CREATE TRIGGER on_delete AFTER DELETE ON records BEGIN
        UPDATE totals SET nbytes = nbytes - old.nbytes,
            protected_bytes = protected_bytes - old.nbytes * old.is_protected;
    END""",
    """CREATE TRIGGER on_update AFTER UPDATE ON records
    WHEN new.is_protected != old.is_protected BEGIN
        UPDATE totals SET
            protected_bytes = protected_bytes + new.nbytes * (new.is_protected - old.is_protected);
    END""",
    f"PRAGMA user_version = {_VERSION}",
)
# A batch is one JSON parameter. `executemany` would wait for the GIL once for each row.
_NAMES = "SELECT value FROM json_each(?)"
_UPSERT = """
    INSERT INTO records
    SELECT json_extract(value, '$[0]'), ?, json_extract(value, '$[1]'),
        json_extract(value, '$[2]'), json_extract(value, '$[3]')
    FROM json_each(?) WHERE true
    ON CONFLICT (name) DO UPDATE SET
        used_at = max(used_at, excluded.used_at),
        is_protected = max(is_protected, excluded.is_protected)"""


class Entry(NamedTuple):
    name: str
    nbytes: int
    """The room that the record takes on the disk."""
    used_at: int
    is_protected: bool


class _UnknownIndexError(sqlite3.DatabaseError):
    """The index is another release's."""


class Index:
    def __init__(self, connection: sqlite3.Connection, folder: Folder) -> None:
        self._connection = connection
        self._folder = folder

    @property
    def nbytes(self) -> int:
        return self._totals()[0]

    def add(
        self, namespace: bytes, entries: list[Entry], demoted: Iterable[str], max_bytes: int
    ) -> set[str]:
        """List the records and make room for them. Return the names that may have a file."""
        execute = self._connection.execute
        with self._transaction():
            execute(
                f"UPDATE records SET used_at = 0, is_protected = 0 WHERE name IN ({_NAMES})",
                [_json(demoted)],
            )
            # The file system keeps some room for others, whatever the flag allows.
            spare = self._folder.free_bytes() - min(GIB, max_bytes // 10)
            max_bytes = min(max_bytes, self._totals()[0] + spare)
            execute(_UPSERT, [namespace, _json(map(tuple, entries))])
            self._delete(list(self._victims(max_bytes)))
            return self._listed([entry.name for entry in entries])

    def erase(self, namespace: bytes) -> None:
        with self._transaction():
            query = "SELECT name FROM records WHERE namespace = ?"
            self._delete([name for (name,) in self._connection.execute(query, [namespace])])

    def delete_unlisted(self, names: Collection[str]) -> None:
        """Delete those of the files that have no row, as after another writer has evicted it."""
        if names:
            with self._transaction():  # an eviction that is under way must end first
                for name in set(names) - self._listed(names):
                    self._folder.delete(name)

    def sweep(self, buckets: Iterable[str]) -> None:
        for bucket in buckets:
            self.delete_unlisted(self._folder.names_in(bucket))

    def create(self) -> bool:
        """Make the tables unless they exist, and return whether the index is new."""
        if self._version() == _VERSION:
            return False
        with self._transaction():
            if (version := self._version()) == _VERSION:  # another writer was sooner
                return False
            if version:
                raise _UnknownIndexError("the index is from another release")
            for statement in _SCHEMA:
                self._connection.execute(statement)
        return True

    def _victims(self, max_bytes: int) -> Iterator[str]:
        """The least recently used go first, by the rule of `engine/kv_cache/eviction.py`."""
        nbytes, protected_bytes = self._totals()
        expiry = time.time_ns() - _PROTECTED_NS
        with self._oldest(False) as ordinary_rows, self._oldest(True) as protected_rows:
            ordinary = next(ordinary_rows, None)
            protected = next(protected_rows, None)
            while nbytes > max_bytes and (ordinary or protected):
                is_within_share = protected_bytes <= _PROTECTED_SHARE * max_bytes
                is_spared = is_within_share and protected and protected.used_at > expiry
                if ordinary and (
                    not protected or is_spared or ordinary.used_at < protected.used_at
                ):
                    victim = ordinary
                    ordinary = next(ordinary_rows, None)
                else:
                    assert protected is not None
                    victim = protected
                    protected = next(protected_rows, None)
                    protected_bytes -= victim.nbytes
                nbytes -= victim.nbytes
                yield victim.name

    @contextmanager
    def _oldest(self, is_protected: bool) -> Iterator[Iterator[Entry]]:
        query = """
            SELECT name, nbytes, used_at, is_protected FROM records
            WHERE is_protected = ? ORDER BY used_at"""
        with closing(self._connection.execute(query, [is_protected])) as rows:
            yield map(Entry._make, rows)

    def _delete(self, names: list[str]) -> None:
        for name in names:
            self._folder.delete(name)
        self._connection.execute(f"DELETE FROM records WHERE name IN ({_NAMES})", [_json(names)])

    def _listed(self, names: Collection[str]) -> set[str]:
        query = f"SELECT json_group_array(name) FROM records WHERE name IN ({_NAMES})"
        return set(orjson.loads(self._connection.execute(query, [_json(names)]).fetchone()[0]))

    def _totals(self) -> tuple[int, int]:
        nbytes, protected_bytes = self._connection.execute("SELECT * FROM totals").fetchone()
        return nbytes, protected_bytes

    def _version(self) -> int:
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield


@contextmanager
def open_index(folder: Folder) -> Iterator[Index]:
    """An index that is damaged or unknown is deleted. The next one begins with an empty folder."""
    path = folder.path / _FILE
    try:
        with closing(sqlite3.connect(path, _LOCK_SECONDS, isolation_level=None)) as connection:
            connection.execute("PRAGMA synchronous = OFF")  # a cache needs no durability
            index = Index(connection, folder)
            if index.create():
                path.chmod(0o600)
                index.sweep(BUCKETS)
            yield index
    except sqlite3.DatabaseError as error:
        # SQLite's own subclasses are for a lock, a full disk and the like.
        if type(error) in (sqlite3.DatabaseError, _UnknownIndexError):
            path.unlink(missing_ok=True)
        raise


def _json(values: Iterable[object]) -> str:
    return orjson.dumps(list(values)).decode()
