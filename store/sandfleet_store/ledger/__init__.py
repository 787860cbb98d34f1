"""The ledger: the truth about jobs, workers and tenants, in Redis.

Each change of state is one script in `lua/`. Every call is safe to repeat after a lost reply, and raises
`Unavailable` while Redis is away.
"""

from typing import Self

from .accounts.audit import Audit
from .accounts.history import HistoryRings
from .accounts.meters import Meters
from .accounts.space import Accounts
from .accounts.tenants import Tenants
from .accounts.tokens import Tokens
from .backups.holds import Backups
from .backups.inventory import Inventory
from .backups.restores import Restores
from .connection import LedgerConnection, key
from .events import Notifications
from .indexes import RecordIndexes
from .jobs.access import AccessIndex
from .jobs.approvals import Approvals
from .jobs.batches import Batches
from .jobs.jobs import Jobs
from .jobs.links import Links
from .jobs.polls import WatcherPolls
from .jobs.removal import RecordRemoval
from .jobs.sandboxes import Sandboxes
from .jobs.waiting import Waiting
from .jobs.webhooks import WebhookOutbox
from .leases.attempts import Attempts
from .leases.grants import Grants
from .leases.rescues import Rescues
from .leases.workers import Workers
from .requirements import check_server
from .scheduling.backlog import Backlog
from .servers import Servers
from .storage.aliases import Aliases
from .storage.drafts import Drafts
from .storage.parts import PartCatalog
from .storage.shared_builds import SharedBuilds
from .storage.snapshots import Snapshots
from .storage.tags import TemplateTags
from .storage.templates import Templates
from .storage.uploads import Uploads
from .storage.volumes import Volumes


class Ledger:
    def __init__(self, url: str, *, timeout: float = 5.0) -> None:
        self.connection = connection = LedgerConnection(url, timeout)
        self.access = AccessIndex(connection)
        self.accounts = Accounts(connection)
        self.aliases = Aliases(connection)
        self.approvals = Approvals(connection)
        self.attempts = Attempts(connection)
        self.audit = Audit(connection)
        self.backlog = Backlog(connection)
        self.backups = Backups(connection)
        self.batches = Batches(connection)
        self.drafts = Drafts(connection)
        self.grants = Grants(connection)
        self.history = HistoryRings(connection)
        self.inventory = Inventory(connection)
        self.jobs = Jobs(connection)
        self.links = Links(connection)
        self.meters = Meters(connection)
        self.parts = PartCatalog(connection)
        self.polls = WatcherPolls(connection)
        self.rescues = Rescues(connection)
        self.restores = Restores(connection)
        self.indexes = RecordIndexes(connection)
        self.removal = RecordRemoval(connection)
        self.sandboxes = Sandboxes(connection)
        self.servers = Servers(connection)
        self.shared_builds = SharedBuilds(connection)
        self.snapshots = Snapshots(connection)
        self.tags = TemplateTags(connection)
        self.templates = Templates(connection)
        self.tenants = Tenants(connection)
        self.tokens = Tokens(connection)
        self.uploads = Uploads(connection)
        self.volumes = Volumes(connection)
        self.waiting = Waiting(connection)
        self.webhooks = WebhookOutbox(connection)
        self.workers = Workers(connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def exists(self) -> bool:
        """Unlike `open`, this starts none."""
        return bool(await self.connection.call("EXISTS", key("format")))

    async def open(self) -> None:
        """Check that this Redis holds a ledger that we can read, or start one in it."""
        await check_server(self.connection)
        await self.connection.check_format()
        await self.connection.check_channels()
        await self.tenants.ensure_default()

    def job_events(self) -> Notifications:
        """Topics are `end:ID` for a final state, and `log:ID` for output and for a change of attempt."""
        return Notifications(self.connection, "events")

    def nudges(self, worker: str) -> Notifications:
        """The topic `renew` asks the worker to renew now, because the answer has changed."""
        return Notifications(self.connection, f"nudges:{worker}")

    async def close(self) -> None:
        await self.connection.close()
