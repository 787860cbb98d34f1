from tests.support.ledger_fixtures import ledger, real_server, redis  # noqa: F401
