"""The metrics that the alerts and the guide name, against those that a server and a worker export."""

import re
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from sandfleet.models.local.embedded import socket_folder
from tests.support.processes import scaled
from tests.support.s3 import find_tool

ROOT = Path(__file__).resolve().parents[3]
GUIDE = (ROOT / "docs/guides/monitor.md").read_text()
RULES = [
    rule
    for group in yaml.safe_load((ROOT / "infra/alerts.yml").read_text())["groups"]
    for rule in group["rules"]
]
RESOURCES = ("slots", "cpus", "memory_bytes", "disk_bytes")


@pytest.fixture(scope="module")
def scrapes(embedded):
    def scrape(name):
        transport = httpx.HTTPTransport(uds=str(socket_folder(embedded.home) / name))
        with httpx.Client(transport=transport, timeout=scaled(60)) as http:
            http.post("http://fleet.test/v1/jobs")  # a route has series only once it was called
            return http.get("http://fleet.test/metrics").raise_for_status().text

    return {"server": scrape("api.sock"), "worker": scrape("worker.sock")}


def families(text):
    return [each for each in text_string_to_metric_families(text) if each.name.startswith("sandfleet_")]


def documented(*headings):
    sections = (
        GUIDE.split(f"### {heading}\n")[1].split("\n#")[0].split("| label |")[0] for heading in headings
    )
    cells = re.findall(r"^\| (`.*?) \|", "".join(sections), re.MULTILINE)
    names = re.findall(r"`(.*?)`", " ".join(cells))
    return {"sandfleet_" + name.replace("*", resource) for name in names for resource in RESOURCES}


def test_the_guide_lists_exactly_what_is_exported(scrapes):
    for part, headings in (("server", ("The fleet", "One server")), ("worker", ("One worker",))):
        exported = {each.name + "_total" * (each.type == "counter") for each in families(scrapes[part])}
        assert exported == documented(*headings)
    assert set(re.findall(r"sandfleet_\w+[a-z]\b", GUIDE)) <= documented("The fleet")
    listed = re.findall(r"`(\w+)`", GUIDE.split("| about | alerts, after `Sandfleet` |")[1].split("\n#")[0])
    assert sorted(f"Sandfleet{name}" for name in listed) == sorted(rule["alert"] for rule in RULES)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_selects_series_that_are_exported(scrapes, rule):
    series = [sample for text in scrapes.values() for each in families(text) for sample in each.samples]
    selectors = re.findall(r"(sandfleet_\w+)(?:\{(.*?)\})?", rule["expr"])
    assert selectors or rule["expr"].startswith("up{")
    for name, matchers in selectors:
        found = [sample.labels for sample in series if sample.name == name]
        assert found, name
        for label, operator, pattern in re.findall(r'(\w+)(=~|!~|!=|=)"(.*?)"', matchers):
            values = [labels[label] for labels in found]
            # A sound fleet has answered no request with the status of a failure.
            if operator[0] == "=" and label != "status":
                assert any(re.fullmatch(pattern, value) for value in values), (name, label, pattern)


@pytest.mark.skipif(not find_tool("promtool"), reason="promtool is not installed; infra/test installs it")
def test_prometheus_finds_no_fault_with_them(scrapes):
    for text in scrapes.values():
        done = subprocess.run(
            [find_tool("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
