"""How long a warm install through the package cache takes.

    python -m benchmarks.packages [--template code] [--runs 5] [--only pip]

An embedded fleet with this host's upstreams runs each install once to fill its cache, and then again in new
VMs. A time is a whole job's, from submit to result, so it includes setting the guest up. `none` installs
nothing, and `offline` has no network either.
"""

import argparse
import statistics
import tempfile
import time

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
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", action="append", choices=INSTALLS)
    given = parser.parse_args()
    print("| install | median seconds | least | most |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as home, Embedded(home) as embedded, embedded.client() as fleet:
        for name in given.only or INSTALLS:
            _, *times = (timed(fleet, given.template, *INSTALLS[name]) for _ in range(given.runs + 1))
            print(
                f"| {name} | {statistics.median(times):.2f} | {min(times):.2f} | {max(times):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
