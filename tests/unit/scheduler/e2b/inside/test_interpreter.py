from types import SimpleNamespace

from sandfleet.errors import QuotaExceeded
from sandfleet_scheduler.e2b.inside.interpreter import list_contexts
from sandfleet_scheduler.e2b.inside.target import Target


class Full:
    """A sandbox with no room for another context."""

    async def contexts(self):
        return [SimpleNamespace(id=id, language="python", cwd="/") for id in ("mine", "default-python")]

    async def create_context(self, id, **_):
        for context in await self.contexts():
            if context.id == id:
                return context
        raise QuotaExceeded("the sandbox has 16 contexts already; remove one")


async def test_contexts_are_listed_when_a_default_one_has_no_room():
    listed = await list_contexts(Target(None, Full(), None, None))
    assert [each["id"] for each in listed] == ["default-python", "mine"]
