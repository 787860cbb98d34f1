"""The ledger: the truth about jobs, workers and tenants, in Redis.

Each change of state is one script in `lua/`. Every call is safe to repeat after a lost reply, and raises
`Unavailable` while Redis is away.
"""

from .accounts import Accounts
from .approvals import Approvals
from .attempts import Attempts
from .audit import Audit
from .backlog import Backlog
from .batches import Batches
from .connection import Connection
from .events import Events
from .grants import Grants
from .history import History
from .jobs import Jobs
from .kept import Kept
from .removal import Removal
from .requirements import check_server
from .rescues import Rescues
from .sandboxes import Sandboxes
from .servers import Servers
from .snapshots import Parts, Snapshots
from .templates import Templates
from .tenants import Tenants
from .tokens import Tokens
from .uploads import Uploads
from .webhooks import Webhooks
from .workers import Workers


class Ledger:
    def __init__(self, url: str, *, timeout: float = 5.0) -> None:
        self.connection = connection = Connection(url, timeout)
        self.accounts = Accounts(connection)
        self.approvals = Approvals(connection)
        self.attempts = Attempts(connection)
        self.audit = Audit(connection)
        self.backlog = Backlog(connection)
        self.batches = Batches(connection)
        self.grants = Grants(connection)
        self.history = History(connection)
        self.jobs = Jobs(connection)
        self.parts = Parts(connection)
        self.rescues = Rescues(connection)
        self.kept = Kept(connection)
        self.removal = Removal(connection)
        self.sandboxes = Sandboxes(connection)
        self.servers = Servers(connection)
        self.snapshots = Snapshots(connection)
        self.templates = Templates(connection)
        self.tenants = Tenants(connection)
        self.tokens = Tokens(connection)
        self.uploads = Uploads(connection)
        self.webhooks = Webhooks(connection)
        self.workers = Workers(connection)

    async def open(self) -> None:
        """Check that this Redis holds a ledger that we can read, or start one in it."""
        await check_server(self.connection)
        await self.connection.check_format()
        await self.connection.check_channels()
        await self.tenants.ensure_default()

    def job_events(self) -> Events:
        """Topics are `end:ID` for a final state, and `log:ID` for output and for a change of attempt."""
        return Events(self.connection, "events")

    def nudges(self, worker: str) -> Events:
        """The topic `renew` asks the worker to renew now, because the answer has changed."""
        return Events(self.connection, f"nudges:{worker}")

    async def close(self) -> None:
        await self.connection.close()
