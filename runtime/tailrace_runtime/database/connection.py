"""Runs transactions on SQLite or PostgreSQL. Each is a plain function that gets a connection."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar
from urllib.parse import urlsplit

from sqlalchemy import URL, Connection, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from tailrace_runtime.errors import UserError

T = TypeVar("T")
P = ParamSpec("P")
Work: TypeAlias = Callable[Concatenate[Connection, P], T]
SQLITE = "sqlite:///"
CONNECTIONS = 4
CONNECT_TIMEOUT_S = 5
# SQLite has one writer at a time. The others wait for this long.
BUSY_TIMEOUT_MS = 12_000
# These are PostgreSQL's classes of errors for a refused login, and for a database that does not exist.
_MISCONFIGURED = ("28", "3D")


class DatabaseFailed(UserError):
    """The database did not answer, or refused. A write may or may not have been committed."""

    def __init__(self, message: str, *, is_misconfigured: bool = False) -> None:
        super().__init__(message)
        self.is_misconfigured = is_misconfigured


class Connections:
    """A pool of connections to one database."""

    def __init__(self, url: str) -> None:
        self.path = Path(url.removeprefix(SQLITE)).absolute() if url.startswith(SQLITE) else None
        address = urlsplit(url)
        # This names the database in messages, without its password.
        self.name = str(self.path or f"{address.netloc.rpartition('@')[2]}{address.path}")
        self._engine = _sqlite_engine(self.path) if self.path else _postgres_engine(url)
        self._writing = asyncio.Lock() if self.path else contextlib.nullcontext()
        self._running: set[asyncio.Task[Any]] = set()

    @property
    def is_missing_file(self) -> bool:
        return self.path is not None and not self.path.exists()

    def create_file(self) -> None:
        """Create a SQLite file that only this user can read, unless it exists."""
        try:
            if self.path:
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except FileExistsError:
            pass
        except OSError as error:
            raise UserError(f"Cannot create the database {self.path}: {error.strerror}.") from None

    async def run(
        self, work: Callable[[Connection], T], *, writes: bool, timeout_s: float | None = None
    ) -> T:
        """Run a transaction, or raise `DatabaseFailed`. It goes on even if its caller is cancelled."""
        task = asyncio.create_task(self._transact(work, writes))
        self._running.add(task)
        task.add_done_callback(self._forget)
        await asyncio.wait([task], timeout=timeout_s)
        if not task.done():
            task.cancel()
            raise DatabaseFailed(f"The database {self.name} gave no answer for {timeout_s:g} s.")
        try:
            return task.result()
        except (DBAPIError, PoolTimeoutError, OSError, sqlite3.Error) as error:
            raise self._failure(getattr(error, "orig", None) or error) from None

    async def flush_deletions(self) -> bool:
        """Empty SQLite's write-ahead log, which still has deleted text. Return False if it is in use."""
        if self.path is None:
            return True
        async with self._writing:
            return await self.run(_empty_write_ahead_log, writes=False)

    async def close(self) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=1)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._engine.dispose(), 1)

    async def _transact(self, work: Callable[[Connection], T], writes: bool) -> T:
        async with self._writing if writes else contextlib.nullcontext(), self._engine.begin() as connection:
            if writes and self.path:
                # A transaction that began as a reader could not wait for the write lock.
                await connection.exec_driver_sql("BEGIN IMMEDIATE")
            return await connection.run_sync(work)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio logs the error if the caller has left.

    def _failure(self, cause: BaseException) -> DatabaseFailed:
        reason = str(cause).partition("\n")[0][:200] or type(cause).__name__
        state = getattr(cause, "sqlstate", None) or ""
        is_bad_file = getattr(cause, "sqlite_errorname", "").startswith(("SQLITE_NOTADB", "SQLITE_CANTOPEN"))
        return DatabaseFailed(
            f"The database {self.name} failed: {reason.removesuffix('.')}.",
            is_misconfigured=is_bad_file or state.startswith(_MISCONFIGURED),
        )


def _sqlite_engine(path: Path) -> AsyncEngine:
    engine = create_async_engine(
        URL.create("sqlite+aiosqlite", database=str(path)),
        connect_args={"isolation_level": None, "timeout": BUSY_TIMEOUT_MS / 1000},
        pool_size=CONNECTIONS,
        max_overflow=0,
        pool_reset_on_return=None,
    )

    @event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        # The page size is that of the padding in the first migration.
        for pragma in ("page_size = 1024", "synchronous = FULL", "secure_delete = ON"):
            connection.cursor().execute(f"PRAGMA {pragma}")

    return engine


def _postgres_engine(url: str) -> AsyncEngine:
    import asyncpg

    async def connect() -> Any:
        # The server ends the transaction of a frozen process, whose locks would hold up all others.
        settings = {"application_name": "tailrace", "idle_in_transaction_session_timeout": "10s"}
        try:
            return await asyncpg.connect(url, timeout=CONNECT_TIMEOUT_S, server_settings=settings)
        except (asyncpg.PostgresError, asyncpg.InterfaceError, ValueError) as error:
            raise DBAPIError(None, None, error) from None

    return create_async_engine(
        "postgresql+asyncpg://", async_creator=connect, pool_size=CONNECTIONS, max_overflow=0
    )


def use_write_ahead_log(connection: Connection) -> None:
    """Let SQLite's readers and its writer work side by side. The file remembers this."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")


def _empty_write_ahead_log(connection: Connection) -> bool:
    # This holds up all writers while it waits for readers, so it must not wait long.
    connection.exec_driver_sql("PRAGMA busy_timeout = 50")
    try:
        return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_MS}")
