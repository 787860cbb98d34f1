"""Checks a spec against a tenant's policy. Servers check at submit, and workers again at each start."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import BaseModel

from sandfleet.models.policy import Hold, Policy
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.secrets import Secret
from sandfleet.models.spec.grading import GraderSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.spec.network import Destination, Network, first_not_allowed
from sandfleet.models.spec.units import format_size
from sandfleet.models.templates import BuildSpec


class Grant(BaseModel, frozen=True):
    """What a VM was given. Its snapshots carry this, and it limits all that starts from them."""

    network: Network = Network()
    network_limit: Network | None = (
        None  # of a sandbox that started from a snapshot: the most it may be set to
    )
    network_rate: float | None = None
    disk_rate: float | None = None
    secrets: list[str] = []  # its ancestors' too, which may live on in it
    held_by: str | None = None  # the job whose export must be approved before its files may leave
    # A worker sets these before it starts the VM.
    in_memory: dict[str, str] | None = None  # the digest of each secret's value that its memory may hold
    key_generation: int = 0  # of its placeholders, and of the oldest authority that it may trust

    def applied_to(self, spec: SandboxSpec) -> SandboxSpec:
        """A sandbox's spec stays as it was submitted, and its grant has what has changed since."""
        return spec.model_copy(
            update={name: getattr(self, name) for name in ("network", "network_rate", "disk_rate")}
        )


def matches(patterns: Sequence[str] | None, *names: str) -> bool:
    """No patterns at all means any name. Only `*` is special."""
    if patterns is None:
        return True
    plain = [pattern.replace("[", "[[]").replace("?", "[?]") for pattern in patterns]
    return any(fnmatchcase(name, pattern) for name in names for pattern in plain)


def _names(template: str) -> tuple[str, str]:
    return template, template.partition("@")[0]


def program_violation(policy: Policy, program: str) -> str | None:
    # A pattern such as /usr/bin/* must not be left by way of /usr/bin/../../tmp.
    if policy.programs is not None and (".." in program.split("/") or not matches(policy.programs, program)):
        hint = "; a command that is a string runs in /bin/sh, so give a list" * (program == "/bin/sh")
        return f"the program {program!r:.100} is not allowed{hint}"
    return None


def violation(policy: Policy, spec: MachineSpec, template: str) -> str | None:
    """The first thing that the policy does not allow. `template` is pinned."""
    for used in (template, *(spec.bases.values() if isinstance(spec, BuildSpec) else ())):
        if not matches(policy.templates, *_names(used)):
            return f"the template {used} is not allowed"
    if isinstance(spec, JobSpec) and (cause := program_violation(policy, spec.argv[0])):
        return cause
    for name in ("cpus", "memory", "disk", "timeout", "lifetime"):
        most, wanted = getattr(policy, name), getattr(spec, name, None) or 0
        if most is not None and wanted > most:
            show = format_size if name in ("memory", "disk") else str if name == "cpus" else "{:g} s".format
            return f"`{name}` may be at most {show(most)}, not {show(wanted)}"
    for secret in spec.secrets:
        if not matches(policy.secrets, secret):
            return f"the secret {secret} is not allowed"
    return network_violation(policy, spec.network)


def network_violation(policy: Policy, network: Network) -> str | None:
    if wider := _excess(network, policy.destinations, policy.registries):
        return f"{wider} is not allowed"
    return None


def inherited_violation(policy: Policy, grant: Grant) -> str | None:
    for secret in grant.secrets:
        if not matches(policy.secrets, secret):
            return f"the secret {secret}, which its snapshot may still hold, is not allowed"
    return None


def _excess(network: Network, allow: list[str] | None, registries: Sequence[str] | None) -> str | None:
    if allow is not None and (destination := first_not_allowed(network.allow, allow)):
        return f"the destination {destination}"
    if registries is not None and (more := sorted(set(network.packages) - set(registries))):
        return f"the registry {more[0]}"
    return None


def wider_network_violation(spec: MachineSpec, parent: Grant) -> str | None:
    """A VM may hold what its policy let in, so no copy of it may reach further than it could."""
    if wider := _excess(spec.network, parent.network.allow, parent.network.packages):
        return f"{spec.from_} could not reach {wider}, and what starts from it gets the same network or less"
    return None


def network_limit(spec: SandboxSpec, grant: Grant) -> Network | None:
    """Release 0.1.0 noted none, but what its sandboxes have is within that of their snapshots."""
    return grant.network if spec.from_ and grant.network_limit is None else grant.network_limit


def limit_violation(network: Network, limit: Network | None) -> str | None:
    if limit is not None and (wider := _excess(network, limit.allow, limit.packages)):
        return f"it started from a snapshot that could not reach {wider}, so it gets that network or less"
    return None


def secret_violation(secret: Secret, template: str) -> str | None:
    if not matches(secret.templates, *_names(template)):
        return f"the secret {secret.name} is not for the template {template}"
    return None


def hosts_unreachable(secret: Secret, network: Network) -> bool:
    """Whether it is brokered for hosts of which the network allows none."""
    pairs = [(Destination.parse(a), Destination.parse(b)) for a in secret.hosts for b in network.allow]
    meet = any((a.names(b.host) or b.names(a.host)) and a.ports & b.ports for a, b in pairs)
    return bool(secret.hosts) and not meet


def export_refusal(spec: MachineSpec, held_by: str, verdict: str) -> str | None:
    """For work that starts from the VM of a job whose export a rule holds."""
    if verdict == "rejected":
        return f"it could read the files of job {held_by}, whose export was rejected"
    if verdict == "held" and not isinstance(spec, JobSpec):
        return f"a sandbox could read the files of job {held_by}, whose export is not approved"
    return None


def holds(
    policy: Policy, spec: MachineSpec, template: str, grant: Grant, held_by: str | None
) -> tuple[str | None, str | None]:
    """Why it must wait for an approval, and why its artifacts must. It starts with the files of `held_by`."""
    if isinstance(spec, GraderSpec):
        # Its log is as open as its job's, but a network could take files further.
        held = hold_reason(policy, "run", spec, template, grant)
        if held_by and spec.network:
            held = held or "its grader has a network, and gets files whose export is held"
        return held, None
    inherited = f"it starts from job {held_by}, whose export is held" if held_by else None
    held = hold_reason(policy, "run", spec, template, grant) or inherited  # its log could show files
    export = hold_reason(policy, "artifacts", spec, template, grant) or inherited
    # Files leave a sandbox at any time, and whoever mounts a volume can read it.
    if not isinstance(spec, JobSpec):
        return held or export, None
    if any(mount.is_saved for mount in spec.volumes):
        held = held or export
    return held, export if spec.artifacts or spec.may_save_vm else None


def hold_reason(
    policy: Policy, what: Literal["run", "artifacts"], spec: MachineSpec, template: str, grant: Grant
) -> str | None:
    kind = "artifacts" if what == "artifacts" else "sandbox" if isinstance(spec, SandboxSpec) else "job"
    rules = (rule for rule in policy.hold if kind in rule.what and _rule_applies(rule, spec, template, grant))
    return next((rule.reason for rule in rules), None)


def _may_run(spec: MachineSpec, programs: list[str] | None) -> bool:
    if not isinstance(spec, JobSpec) or isinstance(spec.command, str):  # a sandbox or a script can run any
        return True
    return matches(programs, spec.argv[0], spec.argv[0].rpartition("/")[2])


def _rule_applies(rule: Hold, spec: MachineSpec, template: str, grant: Grant) -> bool:
    return (
        matches(rule.templates, *_names(template))
        and _may_run(spec, rule.programs)
        and matches(rule.secrets, *grant.secrets)
        and rule.network in (None, bool(spec.network))
        and rule.labels.items() <= spec.labels.items()
    )
