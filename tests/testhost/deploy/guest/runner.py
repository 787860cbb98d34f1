"""Serves the deployment host's serial ports. Each line is a script to run, or an HTTP request to make."""

import http.client
import json
import subprocess
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path


def serve(port):
    with open(port, "rb+", buffering=0) as device:
        pending = b""
        while True:
            if not (chunk := device.read(65536)):
                time.sleep(2)  # nobody is connected
            *requests, pending = (pending + chunk).split(b"\n")
            for request in requests:
                asked = json.loads(request)
                reply = json.dumps(run(asked) if isinstance(asked, str) else send(**asked)).encode() + b"\n"
                while reply:
                    reply = reply[device.write(reply) :]


def run(script):
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        code = subprocess.call(["bash", "-euo", "pipefail", "-c", script], stdout=out, stderr=err)
        out.seek(0)
        err.seek(0)
        return code, out.read().decode(errors="replace"), err.read().decode(errors="replace")


def send(port, **request):
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(**request)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        return 0, repr(error)


for port in Path("/dev").glob("vport*p[1-9]"):
    threading.Thread(target=serve, args=[port]).start()
