from tests.support.ledger_fake import fake_server  # noqa: F401
from tests.support.ledger_fixtures import bench, ledger, redis  # noqa: F401
