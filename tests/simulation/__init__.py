"""Runs a whole cluster in one process, on virtual time and a log in memory, from a seed.

    python -m tests.simulation 7            # one run; a seed and a commit reproduce it exactly
    python -m tests.simulation 7 --log      # the same, with what every process logs

Each simulated process runs its role's real `serve` function. Only what lies outside Tailrace is replaced:

    scheduler.py   the event loops, the clocks, signals and threads
    log.py         Kafka's brokers: topics and consumer groups
    network.py     the way to those brokers, which can be slow, lossy or cut
    clients.py     aiokafka's three clients
    database.py    the database's driver
    faust.py       Faust's consumer
    sockets.py     TCP between the clients and aiohttp
    machines.py    starts the roles, and puts the replacements in place

`traffic.py` makes requests, `faults.py` breaks things, and `promises.py` judges the outcome.
`test_contract.py` holds the replacements for Kafka and Faust to the behaviour of the real ones.
"""
