"""Turn a request to build a template into the spec of a job."""

import asyncio
from functools import partial

from sandfleet.models.compose.images import checked_images
from sandfleet.models.compose.project import ComposeProject
from sandfleet.models.compose.refusals import missing_secrets
from sandfleet.models.dockerfile.plan import parse, refuse
from sandfleet.models.fleet import TenantRules
from sandfleet.models.spec.network import Network
from sandfleet.models.templates import BuildRequest, BuildSpec, Recipe
from sandfleet_store.runtime.thread_time import measured

from ..scheduling.fleet_view import FleetView
from ..scheduling.wait_reasons import networkless, online

_DEFAULTS = {"memory": 1024, "disk": 8192, "timeout": 3600.0}


async def build_spec(
    template: str, request: BuildRequest, rules: TenantRules, view: FleetView, known: list[str]
) -> BuildSpec:
    recipe, policy = request.recipe, rules.policy
    outside, uses_network = await asyncio.to_thread(measured(partial(_needs, recipe)))
    fields = {name: min(usual, getattr(policy, name) or usual) for name, usual in _DEFAULTS.items()}
    if recipe.compose:
        project = ComposeProject.parse(recipe.compose.project)
        refuse(missing_secrets(project, request.secrets), "the Compose project")
        fields |= await _stack_size(project, rules, view)
    fields |= {name: value for name, value in request if value is not None}
    fields |= {"secrets": sorted(set(request.secrets.values())), "secret_ids": request.secrets}
    if request.network is None and uses_network:
        registries = known if policy.registries is None else policy.registries
        # A fleet whose workers can give no network can still build what needs none.
        offline = networkless((await view.read()).hosts)
        fields["network"] = Network() if offline else Network(packages=registries)
    bases = {name: name for name in outside if name not in recipe.images}
    own = {"command": f"sandfleet template build {template}", "template": template, "preemptible": False}
    return BuildSpec.parse({**fields, **own, "bases": bases})


def _needs(recipe: Recipe) -> tuple[list[str], bool]:
    """The templates and images that it names, and whether a step uses the network."""
    plan, images = parse(recipe), checked_images(recipe).values() if recipe.compose else ()
    outside = [*plan.outside, *(name for each in images for name in each.outside)]
    return outside, plan.uses_network or any(each.plan.uses_network for each in images)


async def _stack_size(project: ComposeProject, rules: TenantRules, view: FleetView) -> dict[str, int]:
    """What is only generous yields to the tenant's limits and the largest worker. Limits on memory do not."""
    size, sizes = project.size, [host.capacity for host in online((await view.read()).hosts)]
    cpus = max((each.cpus for each in sizes), default=None), rules.policy.cpus, rules.max_cpus
    memory = max((each.memory for each in sizes), default=None), rules.policy.memory, rules.max_memory
    return {
        "cpus": min([size.cpus, *filter(None, cpus)]),
        "memory": max(min([size.memory, *filter(None, memory)]), size.least_memory),
    }
