"""Turn a request to build a template into the spec of a job."""

import asyncio
from functools import partial

from sandfleet.models.dockerfile.plan import parse
from sandfleet.models.network import Network
from sandfleet.models.policy import Policy
from sandfleet.models.templates import BuildRequest, BuildSpec
from sandfleet_store.runtime.thread_time import measured

from ..scheduling.fleet_view import FleetView
from ..scheduling.wait_reasons import networkless

_DEFAULTS = {"memory": 1024, "disk": 8192, "timeout": 3600.0}


async def build_spec(
    template: str, request: BuildRequest, policy: Policy, view: FleetView, known: list[str]
) -> BuildSpec:
    recipe = request.recipe
    plan = await asyncio.to_thread(measured(partial(parse, recipe)))
    fields = {name: min(usual, getattr(policy, name) or usual) for name, usual in _DEFAULTS.items()}
    fields |= {name: value for name, value in request if value is not None}
    fields |= {"secrets": sorted(set(request.secrets.values())), "secret_ids": request.secrets}
    if request.network is None and plan.uses_network:
        registries = known if policy.registries is None else policy.registries
        # A fleet whose workers can give no network can still build what needs none.
        offline = networkless((await view.read()).hosts)
        fields["network"] = Network() if offline else Network(packages=registries)
    bases = {name: name for name in plan.outside if name not in recipe.images}
    own = {"command": f"sandfleet template build {template}", "template": template, "preemptible": False}
    return BuildSpec.parse({**fields, **own, "bases": bases})
