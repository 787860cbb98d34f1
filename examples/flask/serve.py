"""Turn this folder's Dockerfile into a template, start a sandbox on it, and fetch its page.

    python examples/flask/serve.py [BASE]

BASE is a template, by default `code`, or an image in a registry, such as python:3.12-slim.
"""

import subprocess
import sys
from pathlib import Path

import httpx

from sandfleet import Client

base = sys.argv[1] if sys.argv[1:] else "code"
ready = """python3 -c 'import socket; socket.create_connection(("127.0.0.1", 5000))'"""
build = ["template", "build", "flask", Path(__file__).parent, "--build-arg", f"BASE={base}"]
subprocess.run(
    [sys.executable, "-m", "sandfleet_cli", *build, "--start", "flask run", "--ready", ready], check=True
)

# Flask is up already in the snapshot that the sandbox starts from.
with (
    Client() as fleet,
    fleet.sandbox(template="flask", cpus=2, memory="512M") as box,
    box.forward(5000) as local,
):
    print(httpx.get(local.url, trust_env=False, timeout=60).text, end="")
