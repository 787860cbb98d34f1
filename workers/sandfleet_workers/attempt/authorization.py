"""Checks an attempt against its tenant's rules and secrets as they are now, before it gets a VM."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sandfleet.models.spec.job import JobSpec
from sandfleet_store import policy
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.ledger.leases.grants import StartConditions
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_store.runtime.settings import Settings
from sandfleet_store.secrets import exposure
from sandfleet_store.secrets.exposure import SecretValues
from sandfleet_store.secrets.keys import KeyStore
from sandfleet_store.secrets.vault import no_such_secret

from ..snapshots.store import SnapshotStore
from ..vm.driver import VmFault
from .host_state import HostState
from .secrets import AttemptSecrets, StartRefused, open_secrets


@dataclass(frozen=True)
class Authorizer:
    _ledger: Ledger
    _keys: KeyStore
    _read_secrets: Callable[[str, Sequence[str]], Awaitable[SecretValues]]
    _snapshots: SnapshotStore
    _settings: Settings

    async def authorize(self, claim: Claim[Any]) -> AttemptSecrets:
        """Return its secrets, or raise `StartRefused`."""
        try:
            if cause := policy.violation(claim.rules.policy, claim.spec, claim.template):
                raise _by_policy(claim, cause)
            if not (claim.origin or claim.spec.secrets or claim.rules.policy.hold):
                return AttemptSecrets()
            return await self._grant(claim)
        except StartRefused as error:
            if not _is_suspended(claim):
                raise
            keep = partial(self._ledger.grants.keep_suspension, claim.job, claim.token)
            kept = await retry_while_unavailable("keeping a snapshot", keep)
            hint = f"`--from {kept} --disk-only` opens what it had flushed to disk"
            raise StartRefused(f"{error}; it was suspended, and {hint}") from None

    async def confirm_resume(self, claim: Claim[Any]) -> None:
        """Just before a suspended job continues, record that its snapshot has been used."""
        if _is_suspended(claim):
            # A failover that lost this would let a job that must not repeat anything resume twice.
            replicas = 0 if claim.spec.max_faults else self._settings.replicas
            use = partial(self._ledger.snapshots.use_suspension, claim.job, claim.token, replicas)
            if not await retry_while_unavailable("resuming a job", use):
                raise VmFault("the job has left this worker")

    async def _grant(self, claim: Claim[Any]) -> AttemptSecrets:
        grants, secrets = self._ledger.grants, AttemptSecrets()
        start = await retry_while_unavailable("reading a grant", lambda: grants.start_conditions(claim.job))
        export = await retry_while_unavailable("checking holds", lambda: self._check_holds(claim, start))
        grant = start.grant.model_copy(update={"held_by": claim.job}) if export else start.grant
        if grant.secrets:
            newest = (await retry_while_unavailable("reading the keys", self._keys.rotation)).generation
            read = partial(self._read_secrets, claim.tenant, grant.secrets)
            values = await retry_while_unavailable("reading secrets", read)
            names, inherited = _usable(claim, start, values), await self._inherited(claim, start, values)
            # Processes and files keep the placeholders and the authority that their first ancestor was given.
            first = start.inherited.key_generation if start.inherited and start.inherited.secrets else newest
            generations = range(first, max(first, newest) + 1)
            secrets = await open_secrets(self._settings, claim, values, names, inherited, generations)
            held = [*inherited, *(each.secret.name for each in secrets.opened if not each.secret.hosts)]
            if not _is_suspended(claim):  # whose command keeps the values that it has
                in_memory = {name: values.digest(name) for name in held}
                grant = grant.model_copy(update={"in_memory": in_memory, "key_generation": first})
        if grant != start.grant:
            record = partial(grants.put, claim.job, claim.token, grant, export)
            await retry_while_unavailable("recording a grant", record)
        return secrets

    async def _check_holds(self, claim: Claim[Any], start: StartConditions) -> str | None:
        """Apply the rules that came after its submit. Return why its artifacts are held from now on."""
        held_by = start.held_by
        if not claim.resumes and (cause := policy.inherited_violation(claim.rules.policy, start.grant)):
            raise _by_policy(claim, cause)
        if not claim.resumes and start.inherited and start.inherited.held_by:
            held_by = start.inherited.held_by
            verdict = await self._ledger.approvals.export(held_by)
            if cause := policy.export_refusal(claim.spec, held_by, verdict):
                raise StartRefused(cause)
            held_by = held_by if verdict == "held" else None
        held, export = policy.holds(claim.rules.policy, claim.spec, claim.template, start.grant, held_by)
        if held and not (claim.resumes or start.approved):
            await self._ledger.grants.hold(claim.job, claim.token, held)  # undoes its claim, so it only waits
            raise StartRefused(f"it waits for an approval: {held}")
        return None if start.export_held else export

    async def _inherited(self, claim: Claim[Any], start: StartConditions, now: SecretValues) -> list[str]:
        """The names of the secrets in the memory that it starts from. It must be free to use them all."""
        origin, grant = claim.origin, start.inherited
        # Nobody gets into a suspended job, and one that had kept running would have its values too.
        if not (origin and grant and grant.secrets) or origin.disk_only or _is_suspended(claim):
            return []
        if grant.in_memory is None:
            names, cause = _recognise(
                await self._values_in(claim.tenant, origin.manifest), grant.secrets, now
            )
            grant = grant.model_copy(update={"in_memory": {name: now.digest(name) for name in names}})
        else:
            names, cause = list(grant.in_memory), None
        if not (cause := cause or now.closed_by(grant, claim.template)):
            return names
        if not start.woken:
            raise StartRefused(exposure.closed_memory_message(start.snapshot, cause))
        raise StartRefused(
            f"its memory holds {cause}; `sandfleet sandbox resume --disk-only {claim.job}` boots its files "
            "without its processes, and setting the secret as it was lets it resume whole"
        )

    async def _values_in(self, tenant: str, manifest: str) -> list[str]:
        fetch = partial(self._snapshots.fetch, tenant, manifest, disk_only=True)
        with await retry_while_unavailable("fetching a snapshot", fetch) as snapshot:
            return HostState.model_validate_json(await snapshot.host_state()).masked


def _is_suspended(claim: Claim[Any]) -> bool:
    return isinstance(claim.spec, JobSpec) and claim.resumes


def _by_policy(claim: Claim[Any], cause: str) -> StartRefused:
    kept = "" if isinstance(claim.spec, JobSpec) else "; it keeps its files, and starts once that is allowed"
    return StartRefused(f"by the present policy of tenant {claim.tenant}, {cause}{kept}")


def _usable(claim: Claim[Any], start: StartConditions, now: SecretValues) -> list[str]:
    """A sandbox resumes without those that it may no longer have, or nobody could get at its files."""
    usable = []
    for name in claim.spec.secrets:
        cause: str | None = no_such_secret(claim.tenant, name)
        if stored := now.stored.get(name):
            cause = policy.secret_violation(stored.secret, claim.template)
        if not cause:
            usable.append(name)
        elif not start.woken:
            raise StartRefused(cause)
    return usable


def _recognise(given: list[str], names: list[str], now: SecretValues) -> tuple[list[str], str | None]:
    """For a snapshot of release 0.1.0, whose grant has the names, and whose host state has the values."""
    values = {name: now.stored[name].value(now.keyring) for name in names if name in now.stored}
    found = [name for name, value in values.items() if value in given]
    if set(given) <= set(values.values()):
        return found, None
    minted = [name for name in names if now.delivered(name) and now.stored[name].secret.minter]
    changed = [name for name in names if name not in values or now.delivered(name)]
    changed = [name for name in changed if name not in (*found, *minted)]
    if minted and not changed:
        return found + minted, None
    return found, f"a value of the secret {' or '.join(changed or names)} that has been removed or replaced"
