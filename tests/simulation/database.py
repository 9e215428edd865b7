"""Carries transactions to a real SQLite database in memory, without the driver's thread."""

import sqlalchemy
from aiokafka import errors

from tailrace_runtime.database import connection as real
from tests.simulation.network import Connection

TIMEOUT_S = 10


def simulate_database(network):
    engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.StaticPool)
    network.database = engine

    async def transact(connections, work, writes):
        """A transaction happens at one moment. It may be committed although its answer is lost."""
        process, path = network.scheduler.current, Connection(network, TIMEOUT_S, to_database=True)

        def at_server(reply):
            if network.is_database_down:
                return reply(ConnectionRefusedError("The database is down"))
            # The work reads its own process's clock.
            network.scheduler.switch_to(process)
            try:
                with engine.begin() as connection:
                    result = work(connection)
            except Exception as error:
                return reply(error)
            reply((result,))

        try:
            (result,) = await path.call_and_wait(at_server)
        except errors.KafkaError as error:
            raise ConnectionError(type(error).__name__) from None
        return result

    async def close(connections):
        pass

    real._sqlite_engine = lambda path: None
    real.Connections._transact, real.Connections.close = transact, close
