"""Hold an attempt against its tenant's rules and secrets as they are now, before it gets a VM."""

from typing import Any

from sandfleet.models.spec import JobSpec
from sandfleet_store import policy
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.ledger.leases.grants import StartConditions
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_store.secrets import exposure
from sandfleet_store.secrets.exposure import SecretValues
from sandfleet_store.secrets.vault import no_such_secret

from .host_state import HostState
from .secrets import AttemptSecrets, StartRefused, open_secrets
from .workshop import Workshop


async def authorize_start(shop: Workshop, claim: Claim[Any]) -> AttemptSecrets:
    """Return its secrets, or raise `StartRefused`."""
    try:
        if cause := policy.violation(claim.policy, claim.spec, claim.template):
            raise _by_policy(claim, cause)
        if not (claim.origin or claim.spec.secrets or claim.policy.hold):
            return AttemptSecrets()
        standing = await retry_while_unavailable(
            "reading a grant", lambda: shop.fleet.ledger.grants.start_conditions(claim.job)
        )
        return await _clear(shop, claim, standing)
    except StartRefused as error:
        if not _is_suspended(claim):
            raise
        grants = shop.fleet.ledger.grants
        kept = await retry_while_unavailable(
            "keeping a snapshot", lambda: grants.keep_suspension(claim.job, claim.token)
        )
        raise StartRefused(
            f"{error}; it was suspended, and `--from {kept} --disk-only` opens what it had flushed to disk"
        ) from None


def _is_suspended(claim: Claim[Any]) -> bool:
    return isinstance(claim.spec, JobSpec) and bool(claim.origin and claim.origin.own)


def _by_policy(claim: Claim[Any], cause: str) -> StartRefused:
    kept = "" if isinstance(claim.spec, JobSpec) else "; it keeps its files, and starts once that is allowed"
    return StartRefused(f"by the present policy of tenant {claim.tenant}, {cause}{kept}")


async def _clear(shop: Workshop, claim: Claim[Any], standing: StartConditions) -> AttemptSecrets:
    fleet, grant, secrets = shop.fleet, standing.grant, AttemptSecrets()
    export = await retry_while_unavailable("checking holds", lambda: _check_holds(fleet, claim, standing))
    if export:
        grant = grant.model_copy(update={"held_by": claim.job})
    if grant.secrets:
        newest = (await retry_while_unavailable("reading the keys", fleet.keys.rotation)).generation
        values = await retry_while_unavailable(
            "reading secrets", lambda: fleet.values(claim.tenant, grant.secrets)
        )
        names = _usable(claim, standing, values)
        inherited = await _inherited_secrets(shop, claim, standing, values)
        # Processes and files keep the placeholders and the authority that their first ancestor was given.
        first = (
            standing.inherited.key_generation if standing.inherited and standing.inherited.secrets else newest
        )
        secrets = await open_secrets(
            fleet, claim, values, names, inherited, range(first, max(first, newest) + 1)
        )
        held = [*inherited, *(each.secret.name for each in secrets.opened if not each.secret.hosts)]
        if not _is_suspended(claim):  # whose command keeps the values that it has
            in_memory = {name: values.digest(name) for name in held}
            grant = grant.model_copy(update={"in_memory": in_memory, "key_generation": first})
    if grant != standing.grant:
        await retry_while_unavailable(
            "recording a grant", lambda: fleet.ledger.grants.put(claim.job, claim.token, grant, export)
        )
    return secrets


async def _check_holds(fleet: Backends, claim: Claim[Any], standing: StartConditions) -> str | None:
    """Apply the rules that came after its submit. Return why its artifacts are held from now on."""
    begun, held_by = bool(claim.origin and claim.origin.own), None
    if not begun and (cause := policy.inherited_violation(claim.policy, standing.grant)):
        raise _by_policy(claim, cause)
    if not begun and standing.inherited and (held_by := standing.inherited.held_by):
        verdict = await fleet.ledger.approvals.export(held_by)
        if cause := policy.export_refusal(claim.spec, held_by, verdict):
            raise StartRefused(cause)
        held_by = held_by if verdict == "held" else None
    held, export = policy.holds(claim.policy, claim.spec, claim.template, standing.grant, held_by)
    if held and not (begun or standing.approved):
        await fleet.ledger.grants.hold(claim.job, claim.token, held)
        raise StartRefused(f"it waits for an approval: {held}")  # its claim is undone, so this ends nothing
    return None if standing.export_held else export


def _usable(claim: Claim[Any], standing: StartConditions, now: SecretValues) -> list[str]:
    """A sandbox resumes without those that it may no longer have, or nobody could get at its files."""
    usable = []
    for name in claim.spec.secrets:
        stored = now.stored.get(name)
        cause = (
            policy.secret_violation(stored.secret, claim.template)
            if stored
            else no_such_secret(claim.tenant, name)
        )
        if not cause:
            usable.append(name)
        elif not standing.woken:
            raise StartRefused(cause)
    return usable


async def _inherited_secrets(
    shop: Workshop, claim: Claim[Any], standing: StartConditions, now: SecretValues
) -> list[str]:
    """The names of those in the memory that it starts from, all of which it must be free to use."""
    origin, grant = claim.origin, standing.inherited
    # Nobody gets into a suspended job, and one that had kept running would have its values too.
    if not (origin and grant and grant.secrets) or origin.disk_only or _is_suspended(claim):
        return []
    if grant.in_memory is None:
        names, cause = _recognise(await _values_given(shop, origin.manifest), grant.secrets, now)
        grant = grant.model_copy(update={"in_memory": {name: now.digest(name) for name in names}})
    else:
        names, cause = list(grant.in_memory), None
    if not (cause := cause or now.closed_by(grant, claim.template)):
        return names
    if not standing.woken:
        raise StartRefused(exposure.closed_memory_message(standing.snapshot, cause))
    raise StartRefused(
        f"its memory holds {cause}; `sandfleet sandbox resume --disk-only {claim.job}` boots its files "
        "without its processes, and setting the secret as it was lets it resume whole"
    )


async def _values_given(shop: Workshop, manifest: str) -> list[str]:
    snapshot = await retry_while_unavailable(
        "fetching a snapshot", lambda: shop.shelf.fetch(manifest, disk_only=True)
    )
    try:
        return HostState.model_validate_json(await snapshot.host_state()).masked
    finally:
        snapshot.release()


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
