"""The secrets of one attempt: read or minted, then delivered to the guest or kept for the gateway."""

import asyncio
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sandfleet.errors import HostError
from sandfleet.models import secrets
from sandfleet.models.secrets import Secret
from sandfleet_store import policy
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.runtime.retries import repeat_forever
from sandfleet_store.runtime.settings import Settings
from sandfleet_store.secrets.exposure import SecretValues
from sandfleet_store.secrets.keys import KeyStore
from sandfleet_store.secrets.vault import Vault

from ..masking import Masks
from ..network.gateway import BrokeredSecret

_MINT_WITHIN = 30.0
_FOLLOW_EVERY = 2.0


class StartRefused(Exception):
    """The tenant's present rules or secrets do not let this start. Neither it nor the fleet has failed."""


@dataclass(frozen=True)
class OpenedSecret:
    secret: Secret
    value: str = field(repr=False)
    in_guest: str = field(repr=False)  # the value, or the placeholder of a brokered one


@dataclass(frozen=True)
class AttemptSecrets:
    opened: Sequence[OpenedSecret] = ()
    in_memory: Sequence[str] = field(default=(), repr=False)  # the known values that its memory may hold
    # Of its tenant's authorities: the present one, and those that its processes may still trust.
    ca_seed: bytes = field(default=b"", repr=False)
    earlier_ca_seeds: Sequence[bytes] = field(default=(), repr=False)


async def open_secrets(
    settings: Settings,
    claim: Claim[Any],
    values: SecretValues,
    names: Sequence[str],
    inherited: Sequence[str],
    generations: Sequence[int],
) -> AttemptSecrets:
    """`generations` are those of the keys from its first ancestor's start until now."""
    keyring, opened = values.keyring, []
    for name in names:
        stored = values.stored[name]
        secret, value = stored.secret, stored.value(keyring)  # which also shows that its limits are genuine
        value = await _mint(settings, claim, secret) if secret.minter else value
        # The same at every resume, since running processes keep theirs.
        placeholder = keyring.derive(f"placeholder:{claim.tenant}:{name}", generations[0]).hex()[:32]
        opened.append(OpenedSecret(secret, value, f"sandfleet-{placeholder}" if secret.hosts else value))
    in_memory = [values.stored[name].value(keyring) for name in inherited]
    in_memory += [each.value for each in opened if not each.secret.hosts]
    *earlier, seed = (keyring.derive(f"authority:{claim.tenant}", each) for each in generations)
    return AttemptSecrets(opened, list(dict.fromkeys(filter(None, in_memory))), seed, earlier)


async def follow_brokered(
    vault: Vault,
    keys: KeyStore,
    claim: Claim[Any],
    opened: Sequence[OpenedSecret],
    brokered: Sequence[BrokeredSecret],
    masks: Masks,
) -> None:
    """Until cancelled, give the gateway each one's present value, or none if it may no longer have one."""
    first = {each.secret.name: each for each in opened}

    async def refresh() -> None:
        await asyncio.sleep(_FOLLOW_EVERY)
        found = await vault.find(claim.tenant, [each.name for each in brokered])
        keyring = await keys.load()
        for each in brokered:
            was, now = first[each.name], found.get(each.name)
            if not (now and _still_serves(now.secret, was.secret, claim.template)):
                each.value = each.placeholder
                continue
            value, each.requests = now.value(keyring) or was.value, now.secret.requests  # a minter's is empty
            if value != each.value:
                masks.add(each.name, value)
                each.value = value

    await repeat_forever("reading brokered secrets", refresh, longest_pause=_FOLLOW_EVERY)


def _still_serves(now: Secret, was: Secret, template: str) -> bool:
    """Connections to the hosts that it had may be open, so it must have kept them all."""
    return (
        set(was.hosts) <= set(now.hosts)
        and now.minter == was.minter
        and not policy.secret_violation(now, template)
    )


async def _mint(settings: Settings, claim: Claim[Any], secret: Secret) -> str:
    what = f"the minter {secret.minter} of the secret {secret.name}"
    if not (argv := settings.minters.get(secret.minter or "")):
        raise HostError(f"{what} is not among this worker's `minters`")
    told = {"TENANT": claim.tenant, "JOB_ID": claim.job, "ATTEMPT": claim.attempt, "SECRET": secret.name}
    env = {name: value for name, value in os.environ.items() if not name.startswith("SANDFLEET_")}
    env |= {f"SANDFLEET_{name}": str(value) for name, value in told.items()}
    try:
        async with asyncio.timeout(limit := _MINT_WITHIN * settings.deadline_scale):
            value = (await _output(argv, env, what)).decode().removesuffix("\n")
    except TimeoutError:
        raise HostError(f"{what} did not end within {limit:g} s") from None
    except OSError as error:
        raise HostError(f"{what} cannot be run: {error.strerror}") from None
    except UnicodeError:
        raise HostError(f"{what} printed something that is not UTF-8") from None
    if cause := secrets.value_problem(value, brokered=bool(secret.hosts)):
        raise HostError(f"the value from {what} {cause}")
    return value


async def _output(argv: list[str], env: dict[str, str], what: str) -> bytes:
    null = asyncio.subprocess.DEVNULL  # its errors may quote a credential, so they reach no log
    process = await asyncio.create_subprocess_exec(
        *argv, env=env, stdin=null, stdout=asyncio.subprocess.PIPE, stderr=null, process_group=0
    )
    assert process.stdout
    try:
        await process.stdout.readexactly(secrets.LONGEST + 2)
        raise HostError(f"{what} printed more than a secret may hold")
    except asyncio.IncompleteReadError as end:
        output = end.partial
        if code := await process.wait():
            raise HostError(f"{what} exited with status {code}; run it by hand to see why") from None
        return output
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
