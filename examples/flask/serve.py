"""Turn this folder's Dockerfile into a template, start a sandbox on it, and fetch its page.

    python examples/flask/serve.py [BASE]

BASE is a template, by default `code`, or an image in a registry, such as python:3.12-slim.
"""

import sys
from pathlib import Path

import httpx

from sandfleet import Client

with Client() as fleet:
    build = fleet.build_template(
        "flask",
        context=Path(__file__).parent,
        args={"BASE": sys.argv[1] if sys.argv[1:] else "code"},
        start="flask run",
        ready="""python3 -c 'import socket; socket.create_connection(("127.0.0.1", 5000))'""",
    )
    for chunk in build.logs(follow=True, notices=True):
        end = "\n" if chunk.stream == "notice" else ""
        print(chunk.data.decode(errors="replace"), end=end, file=sys.stderr)
    result = build.wait()
    if not result.built:
        sys.exit(f"the build ended as {result.state}: {result.reason}")
    print(result.built)

    # Flask is already up in the snapshot that the sandbox starts from.
    with fleet.sandbox(template=result.built, cpus=2) as box, box.forward(5000) as local:
        print(httpx.get(local.url, trust_env=False, timeout=60).text, end="")
