"""How long a warm install through the package cache takes.

    python -m benchmarks.packages [--template code] [--seconds 210] [--only pip]

An embedded fleet with this host's upstreams runs each install once to fill its cache, and then again in new
VMs. A time is a whole job's, from submit to result, so it includes setting the guest up. `none` installs
nothing, and `offline` has no network either. The installs take turns, for as many rounds as fit in
`--seconds` and at least one. To compare two releases, give both the same version of a template.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import Embedded

INSTALLS = {
    "offline": ([], "true"),
    "none": (["pypi", "npm", "apt"], "true"),
    "pip": (["pypi"], "pip install --ignore-installed flask==3.0.3 requests==2.32.3"),
    "npm": (["npm"], "npm install express@4.21.2"),
    "apt": (["apt"], "apt-get update && apt-get install -y tree bc"),
}


def timed(fleet, template, registries, command):
    started = time.monotonic()
    result = fleet.run(
        command, template=template, memory="1G", timeout="30m", network={"packages": registries}
    )
    assert result.state == "succeeded", result.stderr.decode()
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--template", default="code")
    parser.add_argument("--seconds", type=float, default=210)
    parser.add_argument("--only", action="append", choices=INSTALLS)
    given = parser.parse_args()
    ends, times = time.monotonic() + given.seconds, {name: [] for name in given.only or INSTALLS}
    with tempfile.TemporaryDirectory() as home, Embedded(home) as embedded, embedded.client() as fleet:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda name: timed(fleet, given.template, *INSTALLS[name]), reversed(times)))
        while True:
            for name, taken in times.items():
                taken.append(timed(fleet, given.template, *INSTALLS[name]))
            if time.monotonic() + sum(taken[-1] for taken in times.values()) > ends:
                break
    print("| install | runs | median seconds | least | most |\n|---|---|---|---|---|")
    for name, taken in times.items():
        figures = " | ".join(f"{figure(taken):.2f}" for figure in (statistics.median, min, max))
        print(f"| {name} | {len(taken)} | {figures} |")


if __name__ == "__main__":
    main()
