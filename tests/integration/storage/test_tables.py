"""The tables themselves."""

import random
import re

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tailrace_runtime.database import tables
from tailrace_runtime.database.connection import use_write_ahead_log
from tailrace_runtime.database.migrations import VERSION_TABLE, migrate, version_of
from tailrace_runtime.errors import UserError
from tests.harness.postgres import run_on, sql


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    return (
        f"sqlite:///{tmp_path}/db"
        if request.param == "sqlite"
        else request.getfixturevalue("postgres").new_database()
    )


def test_the_migrations_make_the_tables_that_the_code_expects(url):
    def differences(connection):
        migrate(connection)
        options = {"version_table": VERSION_TABLE, "include_name": lambda name, *_: name != "padding"}
        return compare_metadata(MigrationContext.configure(connection, opts=options), tables.metadata)

    assert run_on(url, differences) == []
    sql(url, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(UserError, match="needs a newer release"):
        run_on(url, version_of)


def test_sqlite_keeps_no_copy_of_a_deleted_row(tmp_path):
    """`secure_delete` alone leaves about one in a hundred of these."""
    rng, file, count = random.Random(1), tmp_path / "db", 3000
    deleted = rng.sample(range(count), count // 2)

    def text(number):
        return b"<%06d>" % number * rng.randint(2, 40)

    def work(connection):
        run, columns = connection.exec_driver_sql, "id, created_ms, has_begun, is_temporary, owner, start"
        use_write_ahead_log(connection), migrate(connection), run("BEGIN")
        for number in range(count):
            run(
                f"INSERT INTO streams ({columns}) VALUES (?, 0, 0, 0, '', ?)",
                (number, text(number)),
            )
            earlier = max(number - rng.randrange(20), 0)
            run("UPDATE streams SET result = ? WHERE id = ?", (text(earlier), str(earlier)))
        run("DELETE FROM streams WHERE id = ?", [(str(number),) for number in deleted])

    run_on(f"sqlite:///{file}", work)
    found = {int(number) for number in re.findall(rb"<(\d{6})>", file.read_bytes())}
    assert found == set(range(count)) - set(deleted)
