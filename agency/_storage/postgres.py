"""A blocking connection to PostgreSQL, and its failures."""

from collections.abc import Sequence
from typing import Any

from agency._util.checks import import_extra
from agency.errors import AgencyError, TransientError, newer_format

POSTGRES_SCHEMES = ("postgresql://", "postgres://")
CONNECT_TIMEOUT = 5

# A server or a network that has gone away is noticed within seconds. The URL may set other values.
_DEFAULTS = {
    "connect_timeout": CONNECT_TIMEOUT,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "application_name": "agency",
}
_SETUP_LOCK = 0x6167656E6379  # Any number that all processes share: these are the letters of "agency".
_FORMATS = "CREATE TABLE IF NOT EXISTS agency_formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL)"


class Postgres:
    """One format's tables. The connection opens when it is needed, and one thread at a time may use it.

    Each statement is a transaction of its own. So a process that is frozen holds no lock.

    Attributes:
        where: The server and the database, without the password.
    """

    def __init__(self, url: str, name: str, version: int, schema: str) -> None:
        self._psycopg = import_extra("psycopg", extra="postgres", feature="A postgresql:// store")
        try:
            self._settings = _DEFAULTS | self._psycopg.conninfo.conninfo_to_dict(url)
        except self._psycopg.Error:  # Its message may quote the password.
            raise ValueError(
                "store is no valid URL, such as postgresql://user:password@host/database."
            ) from None
        host, database = self._settings.get("host", "localhost"), self._settings.get("dbname", "")
        self.where = f"PostgreSQL at {host}:{self._settings.get('port', 5432)}/{database}"
        # The rest of such a password is read as the host or the database, which errors name.
        if "@" in self.where:
            raise ValueError("store is no valid URL. In its password, write @ as %40 and / as %2F.")
        self._name, self._version, self._schema = name, version, schema
        self._connection: Any = None

    def execute(self, statement: str, values: Sequence[Any] | None = None) -> list[tuple[Any, ...]]:
        """Run a statement once, and return its rows. After a `TransientError` it may have taken effect."""
        try:
            if self._connection is None:
                self._connection = self._connect()
            cursor = self._connection.execute(statement, values)
            return cursor.fetchall() if cursor.rownumber is not None else []
        except (self._psycopg.OperationalError, self._psycopg.errors.ReadOnlySqlTransaction) as error:
            self.close()  # After a failover, the old server may have become a read-only copy.
            raise TransientError(f"{self.where} cannot be used: {error}") from None
        except (self._psycopg.Error, UnicodeError) as error:
            raise AgencyError(f"Cannot use {self.where}: {error}") from None

    def execute_repeatable(
        self, statement: str, values: Sequence[Any] | None = None
    ) -> list[tuple[Any, ...]]:
        """Run a statement that does no harm if it runs twice. A connection that has died is replaced."""
        was_connected = self._connection is not None
        try:
            return self.execute(statement, values)
        except TransientError:
            if not was_connected:
                raise
        return self.execute(statement, values)

    def close(self) -> None:
        """Close the connection. The next use opens another."""
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> Any:
        connection = self._psycopg.connect(**self._settings | {"client_encoding": "UTF8"}, autocommit=True)
        try:
            # A database that is set up needs no right to create tables.
            if self._stored_version(connection) is None:
                connection.execute(  # With no values this is one message to the server, and one transaction.
                    f"SELECT pg_advisory_xact_lock({_SETUP_LOCK}); {_FORMATS}; {self._schema}; "
                    f"INSERT INTO agency_formats VALUES ('{self._name}', {self._version}) "
                    "ON CONFLICT DO NOTHING"
                )
            if (found := self._stored_version(connection)) != self._version:
                raise newer_format(f"{self.where} ({self._name})", found, self._version)
        except BaseException:
            connection.close()
            raise
        return connection

    def _stored_version(self, connection: Any) -> int | None:
        if connection.execute("SELECT to_regclass('agency_formats')").fetchone()[0] is None:
            return None
        row = connection.execute(
            "SELECT version FROM agency_formats WHERE name = %s", [self._name]
        ).fetchone()
        return None if row is None else int(row[0])
