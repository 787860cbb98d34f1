"""The images of a stack, each as the recipe that makes it."""

from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from ...errors import InvalidRequest
from ..dockerfile.plan import BuildPlan, examine, refuse
from ..templates import BuildProblem, Recipe, ServiceBuild
from .project import BuildSection, ComposeProject
from .refusals import refusals


@dataclass
class StackImage:
    name: str  # by which the project knows it
    recipe: Recipe
    plan: BuildPlan
    services: list[str]
    is_built: bool
    siblings: dict[str, int] = field(default_factory=dict)  # the stack's own images among its bases

    @property
    def outside(self) -> list[str]:
        """The templates and images that it needs."""
        return [name for name in self.plan.outside if name not in self.siblings]

    def located(self, problem: BuildProblem) -> BuildProblem:
        key = "build" if self.is_built else "image"
        return BuildProblem(message=f"services.{self.services[0]}.{key}: {problem}")


def checked_images(recipe: Recipe) -> dict[int, StackImage]:
    """As `stack_images`, of a recipe in which nothing is refused."""
    assert recipe.compose
    project = ComposeProject.parse(recipe.compose.project)
    problems = refusals(project) + [
        BuildProblem(message=f"services.{name}.build: the recipe's `builds` has no Dockerfile for it")
        for name, service in project.services.items()
        if service.build and name not in recipe.compose.builds
    ]
    refuse(problems, "the Compose project")
    images = stack_images(project, recipe.compose.builds, recipe.onbuild)
    problems = [each.located(problem) for each in images.values() for problem in each.plan.refusals]
    refuse(problems, "the Compose project")
    return images


def stack_images(
    project: ComposeProject, builds: dict[str, ServiceBuild], onbuild: dict[str, list[str]]
) -> dict[int, StackImage]:
    """By their numbers, and each after those that it is built on. A build with no Dockerfile is left out."""
    images: list[StackImage] = []
    numbers: dict[str, int] = {}
    for name, service in project.services.items():
        if service.build and name in builds:
            recipe = _built(service.build, builds[name], onbuild)
            tag = service.image or f"{project.get('name')}-{name}".lower()
            numbers |= dict.fromkeys(map(_tagged, (tag, *service.build.tags)), len(images))
            images.append(StackImage(tag, recipe, examine(recipe), [name], is_built=True))
    for number, each in enumerate(images):
        bases = {name: numbers.get(_tagged(name), number) for name in each.plan.outside}
        each.siblings = {name: other for name, other in bases.items() if other != number}
    for name, service in project.services.items():
        if service.image and not service.build:
            if (number := numbers.setdefault(_tagged(service.image), len(images))) == len(images):
                recipe = Recipe.parse({"dockerfile": f"FROM {service.image}\n", "keep_onbuild": True})
                images.append(StackImage(service.image, recipe, examine(recipe), [], is_built=False))
            images[number].services.append(name)
    order = TopologicalSorter({number: each.siblings.values() for number, each in enumerate(images)})
    try:
        return {number: images[number] for number in order.static_order()}
    except CycleError as error:
        names = " and ".join(images[number].name for number in error.args[1][1:])
        raise InvalidRequest(f"the images {names:.300} are built on each other") from None


def _built(section: BuildSection, build: ServiceBuild, onbuild: dict[str, list[str]]) -> Recipe:
    args = {name: value for name, value in section.args.items() if value is not None}
    return Recipe.parse({**dict(build), "args": args, "target": section.target, "onbuild": onbuild})


def _tagged(name: str) -> str:
    return name.removesuffix(":latest")
