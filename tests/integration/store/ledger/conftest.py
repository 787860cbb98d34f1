from tests.support.ledger_fixtures import bench, ledger, real_server, redis  # noqa: F401
