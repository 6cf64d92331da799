"""The job journal: a SQLite file that records each job before it is sent, and its results once they arrive."""

import json
import os
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from ketlearn.arrays import Floats
from ketlearn.backends.device.jobs.fingerprint import COARSE_TOLERANCE, Fingerprint

VERSION = 2
_APPLICATION_ID = int.from_bytes(b"ketj")
# Each version only adds tables, so this script also migrates. ketlearn 0.1 wrote `jobs` alone.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS jobs (
    tag TEXT PRIMARY KEY, call TEXT NOT NULL, device TEXT NOT NULL, created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    shots INTEGER NOT NULL, items TEXT NOT NULL, job_id TEXT, readings BLOB
);
CREATE INDEX IF NOT EXISTS jobs_by_call ON jobs (call);
CREATE TABLE IF NOT EXISTS unreturned (call TEXT PRIMARY KEY, family TEXT NOT NULL, owner TEXT);
CREATE TABLE IF NOT EXISTS failures (tag TEXT PRIMARY KEY, reason TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS families (
    family TEXT PRIMARY KEY, structure TEXT NOT NULL, first_sum REAL NOT NULL, fingerprint BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS families_by_structure ON families (structure, first_sum);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
"""
_V1_MIGRATION = """
CREATE TABLE IF NOT EXISTS adopted (call TEXT PRIMARY KEY, family TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS v1_aliases (
    call TEXT PRIMARY KEY, family TEXT NOT NULL, seed INTEGER NOT NULL, repeat INTEGER
);
CREATE INDEX IF NOT EXISTS v1_aliases_by_family ON v1_aliases (family);
"""
_PATH_HINT = "To keep it elsewhere, give the Device journal=path, or set XDG_STATE_HOME."


def get_default_path() -> Path:
    """Return the path of the journal in the user's state directory."""
    try:
        state_directory = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    except RuntimeError as error:
        raise ValueError(f"There is no home directory for the job journal. {_PATH_HINT}") from error
    return Path(state_directory, "ketlearn", "journal.sqlite")


def _identify_process(pid: int) -> str | None:
    """Return an identifier of the process `pid` that no later process shares, or None if it is not running."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return f"{pid}:{process.create_time()}"
    return None


class PubRecord(NamedTuple):
    """What one PUB of a job measures: some circuits of an experiment, on the rows from `start` to `stop`."""

    experiment_index: int
    circuit_indices: list[int]
    start: int
    stop: int
    readout_errors: Any
    """The readout errors of each bit when the job was sent, if they are to be mitigated."""


class JobRecord(NamedTuple):
    """One job in the journal."""

    tag: str
    pubs: list[PubRecord]
    job_id: str | None = None
    results: Floats | None = None
    """Each PUB's array of shape (rows, results), flattened and concatenated."""
    created: str = ""
    failure: str | None = None
    """The provider's reason, if the job failed and would fail again."""


class V1Alias(NamedTuple):
    """The family, seed and repeat that the version 1 key `call` stands for. With `repeat=None`, every repeat."""

    call: str
    family: str
    seed: int
    repeat: int | None


def _encode_pubs(pubs: Sequence[PubRecord]) -> str:
    """Return `pubs` as the JSON text that the journal stores."""
    return json.dumps([[p.experiment_index, p.circuit_indices, p.start, p.stop, p.readout_errors] for p in pubs])


def _decode_pubs(text: str) -> list[PubRecord]:
    """Return the records that `_encode_pubs` stored as `text`."""
    return [
        PubRecord(experiment_index=index, circuit_indices=circuits, start=start, stop=stop, readout_errors=errors)
        for index, circuits, start, stop, errors in json.loads(text)
    ]


def _encode_floats(values: Floats) -> bytes:
    """Return `values` as little-endian doubles."""
    return values.astype("<f8").tobytes()


class Journal:
    """An open job journal: the SQLite database that records device jobs and their results, so that none is paid for
    twice. `path` is None if it is in memory.
    """

    def __init__(self, connection: sqlite3.Connection, path: Path | None) -> None:
        self._execute, self.path = connection.execute, path

    def find_family(self, structure: str, fingerprint: Fingerprint) -> str | None:
        """Return the oldest family with this `structure` whose fingerprint is within the tolerance of `fingerprint`.

        Taking the oldest means that no family which is added later changes the result. A family is the set of
        `Device.measure` calls that are equal within rounding. The result is its key, or None.
        """
        query = "SELECT family, fingerprint FROM families WHERE structure = ? AND first_sum BETWEEN ? AND ?"
        bounds = fingerprint.coarse_sums[0] - COARSE_TOLERANCE, fingerprint.coarse_sums[0] + COARSE_TOLERANCE
        for family, data in self._execute(f"{query} ORDER BY rowid", [structure, *bounds]).fetchall():
            try:
                stored = Fingerprint.from_bytes(data)
            except (TypeError, ValueError) as error:
                raise sqlite3.DatabaseError("a fingerprint is damaged") from error
            if fingerprint.is_within_tolerance(stored):
                return family
        return None

    def add_family(self, family: str, structure: str, fingerprint: Fingerprint) -> None:
        """Store the key `family` with its `structure` hash and `fingerprint`, unless it is already stored.

        A family is the set of `Device.measure` calls that are equal within rounding. It keeps the fingerprint of its
        first call, so matches cannot drift.
        """
        values = [family, structure, fingerprint.coarse_sums[0], fingerprint.to_bytes()]
        self._execute("INSERT OR IGNORE INTO families VALUES (?, ?, ?, ?)", values)

    def get_jobs(self, call: str) -> list[JobRecord]:
        """Return the job records of one `Device.measure` call, whose key is `call`, oldest first."""
        rows = self._execute(
            "SELECT tag, items, job_id, readings, created, reason FROM jobs LEFT JOIN failures USING (tag) "
            "WHERE call = ? ORDER BY jobs.rowid",
            [call],
        )
        try:
            return [
                JobRecord(tag, _decode_pubs(items), job_id, data and np.frombuffer(data, "<f8"), created, reason)
                for tag, items, job_id, data, created, reason in rows
            ]
        except (TypeError, ValueError) as error:
            raise sqlite3.DatabaseError("a record is damaged") from error

    def add_job(
        self, call: str, device_name: str, shots: int, pubs: list[PubRecord], results: Floats | None = None
    ) -> JobRecord:
        """Record a job of the `Device.measure` call with key `call`, and return its record, which has a new tag.

        The job is about to be sent or, with `results`, is the finished part of a job that failed. `pubs` lists its
        circuits and input rows.
        """
        job = JobRecord(f"ketlearn-{uuid.uuid4().hex}", pubs)
        data = None if results is None else _encode_floats(results)
        values = [job.tag, call, device_name, shots, _encode_pubs(pubs), data]
        self._execute("INSERT INTO jobs (tag, call, device, shots, items, readings) VALUES (?, ?, ?, ?, ?, ?)", values)
        return job

    def require_unfinished_job(self, tag: str) -> None:
        """Raise ValueError unless the job `tag` exists and has no results."""
        if not self._execute("SELECT 1 FROM jobs WHERE tag = ? AND readings IS NULL", [str(tag)]).fetchone():
            raise ValueError(f"No unfinished job in the journal ({self.path}) has the tag {tag!r}.")

    def store_job_id(self, tag: str, job_id: str) -> None:
        """Record that the provider accepted the job `tag` as `job_id`."""
        self._execute("UPDATE jobs SET job_id = ? WHERE tag = ?", [job_id, tag])

    def store_results(self, tag: str, results: Floats) -> None:
        """Record the `results` of the job `tag`, which finishes it."""
        self._execute("UPDATE jobs SET readings = ? WHERE tag = ?", [_encode_floats(results), tag])

    def store_failure(self, tag: str, reason: str) -> None:
        """Record that the job `tag` failed for a `reason` that would recur."""
        self._execute("INSERT OR REPLACE INTO failures VALUES (?, ?)", [tag, reason])

    def delete_unfinished_job(self, tag: str) -> None:
        """Delete the job `tag` if it has no results, so that its circuits are sent again."""
        self._execute("DELETE FROM jobs WHERE tag = ? AND readings IS NULL", [tag])
        self._execute("DELETE FROM failures WHERE tag = ?", [tag])

    def list_failed_tags(self, tag: str) -> list[str]:
        """Return the tags of the failed jobs that belong to the same `Device.measure` call as the job `tag`."""
        query = "SELECT tag FROM jobs JOIN failures USING (tag) WHERE call = (SELECT call FROM jobs WHERE tag = ?)"
        return [failed_tag for (failed_tag,) in self._execute(query, [tag])]

    def claim_call(self, call: str, family: str) -> None:
        """Record that this process is waiting for the results of the unseeded `Device.measure` call with key `call`.

        That key is random, so after an interruption it can be found only through `family`, the key that equal calls
        share.
        """
        owner = _identify_process(os.getpid())
        self._execute("INSERT OR REPLACE INTO unreturned VALUES (?, ?, ?)", [call, family, owner])

    def release_calls(self, calls: Sequence[str], has_returned: bool) -> None:
        """Record that this process no longer waits for the unseeded `Device.measure` calls with the keys `calls`.

        If `has_returned`, the caller received their results. Otherwise any process may resume them.
        """
        action = "DELETE FROM unreturned" if has_returned else "UPDATE unreturned SET owner = NULL"
        self._execute(f"{action} WHERE call IN (SELECT value FROM json_each(?))", [json.dumps(calls)])

    def list_interrupted_calls(self, family: str) -> list[str]:
        """Return the keys of unseeded `Device.measure` calls whose results no process has received or still waits for.

        Only calls of `family`, the key that equal calls share, are listed.
        """
        rows = self._execute("SELECT call, owner FROM unreturned WHERE family = ? ORDER BY rowid", [family])
        return [call for call, owner in rows if owner is None or owner != _identify_process(int(owner.split(":")[0]))]

    @cached_property
    def is_migrated(self) -> bool:
        """Whether the journal file was created in format version 1, and so may hold device jobs under
        version 1 keys.
        """
        return self._execute("SELECT 1 FROM sqlite_master WHERE name = 'v1_aliases'").fetchone() is not None

    def is_v1_call_available(self, call: str, v1_family: str, family: str) -> bool:
        """Return whether the version 1 key `call` has jobs, and no other variant of the backend has replayed them.

        `family` and `v1_family` are the keys, in journal versions 2 and 1, that equal `Device.measure` calls share. A
        variant is the same backend under other settings or noise.
        """
        query = (
            "SELECT coalesce(adopted.family, :v1_family), coalesce(v1_aliases.family, :family) "
            "FROM jobs LEFT JOIN adopted USING (call) LEFT JOIN v1_aliases USING (call) WHERE call = :call"
        )
        owners = self._execute(query, {"call": call, "v1_family": v1_family, "family": family}).fetchone()
        return owners == (v1_family, family)

    def find_v1_alias(self, family: str, seed: int, repeat: int | None) -> str | None:
        """Return the version 1 journal key that is stored for `family`, `seed` and `repeat`, or None.

        `family` is the key that equal `Device.measure` calls share, and `repeat` counts the earlier ones with that
        `seed`.
        """
        query = "SELECT call FROM v1_aliases WHERE family = ? AND seed = ? AND repeat IS ?"
        row = self._execute(query, [family, seed, repeat]).fetchone()
        return None if row is None else row[0]

    def add_v1_alias(self, alias: V1Alias) -> None:
        """Store `alias`, which maps a measurement to its key in journal format 1, unless that key already
        has an alias.
        """
        values = [alias.call, alias.family, alias.seed, alias.repeat]
        self._execute("INSERT OR IGNORE INTO v1_aliases VALUES (?, ?, ?, ?)", values)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold an exclusive inter-process lock on the journal during the `with` block, so that two processes cannot
        submit the same device jobs. Wait until the lock is free. An in-memory journal takes no lock.
        """
        with ExitStack() as stack:
            if self.path is not None:
                lock = sqlite3.connect(f"{self.path}.lock", timeout=0.5, isolation_level=None)
                stack.enter_context(closing(lock))
                while not _try_lock(lock):  # The short timeout lets Ctrl-C through.
                    pass
            yield


def _try_lock(connection: sqlite3.Connection) -> bool:
    """Try to begin an exclusive transaction on `connection`. Return False if another connection holds the lock."""
    try:
        connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True


def _prepare_schema(connection: sqlite3.Connection, path: Path | None) -> None:
    """Create or migrate the tables in one transaction. Raises ValueError for a foreign or newer file."""
    query = "SELECT (SELECT count(*) FROM sqlite_master), * FROM pragma_application_id, pragma_user_version"
    table_count, application_id, version = connection.execute(query).fetchone()
    if table_count and application_id != _APPLICATION_ID:
        raise ValueError(f"{path} is a database, but not a ketlearn journal. Choose another file.")
    if version > VERSION:
        raise ValueError(f"{path} has version {version}, and this ketlearn reads up to {VERSION}. Upgrade it.")
    if version < VERSION:
        migration = _V1_MIGRATION if table_count else ""
        connection.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} {migration} COMMIT;")


@contextmanager
def open_journal(path: Path | None) -> Iterator[Journal]:
    """Yield the job journal at `path`, creating or migrating the file, or for None an empty journal in memory. Each
    change is committed at once. Raise ValueError if the file is unusable.
    """
    try:
        if path is not None:
            with suppress(OSError):  # Connecting reports it.
                path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path or ":memory:", timeout=60, isolation_level=None)) as connection:
            _prepare_schema(connection, path)
            yield Journal(connection, path)
    except sqlite3.DatabaseError as error:
        raise ValueError(
            f"{path} cannot be used as a job journal: {error}. Another would lack its jobs, and buy them again. "
            + _PATH_HINT
        ) from error
