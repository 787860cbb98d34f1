"""What is made of the output of `docker compose config`."""

from types import SimpleNamespace

from sandfleet.transfer.builds.compose.config import print_config
from sandfleet.transfer.builds.compose.source import ComposeSource
from sandfleet.transfer.builds.compose.stack import LocalStack

# As Compose prints a service with the label `a$b=c$d`, the label `two$$=1` and the variable `E$F=g`.
PRINTED = b"""
services:
  app:
    image: a
    environment:
      E$$F: g
    labels:
      a$$b: c$$d
      two$$$$: "1"
"""


async def test_a_dollar_stays_doubled_only_where_compose_will_halve_it(tmp_path):
    async def run(*_, **__):
        return SimpleNamespace(exit_code=0, truncated=False, stdout=PRINTED, stderr=b"")

    async def blocking(work):
        return work()

    source = ComposeSource({"services": {}}, tmp_path, {})
    stack = LocalStack(source, await print_config(source, run, blocking, print))
    assert stack.document["services"]["app"] == {
        "image": "a",
        "environment": {"E$F": "g"},
        "labels": {"a$b": "c$$d", "two$$": "1"},
    }
    assert stack.project.services["app"].get("labels") == {"a$b": "c$d", "two$$": "1"}
