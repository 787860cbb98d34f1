"""A real S3 server for tests and benchmarks: SeaweedFS, or moto's where that is not installed."""

import importlib.util
import json
import os
import secrets
import shutil
import sys
import warnings
from contextlib import closing, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.processes import Service, free_port, scaled

TOOLS = Path(__file__).resolve().parents[2] / ".venv/tools/bin"
_PROBE = {"Bucket": "probe", "Key": "ready"}
_PARTS = ("master", "volume", "filer")


def find_tool(name):
    """Return the path of a program on PATH or among those that infra/test installs, or None."""
    return shutil.which(name) or shutil.which(name, path=TOOLS)


class S3Server(Service):
    """One server with an empty bucket. moto (`real` is false) checks no credentials and keeps no data.

    SeaweedFS holds writes back until 15 s after each start, and has no setting against that.
    `start` returns once it reads, so start it early, and call `wait_until_warm` before timing anything.
    """

    bucket = "sandfleet"

    def __init__(self, folder, *, bind="127.0.0.1"):
        super().__init__(Path(folder).absolute())
        self._weed = find_tool("weed")
        self.real = self._weed is not None
        if not self.real:
            if not importlib.util.find_spec("moto"):
                raise RuntimeError("Neither SeaweedFS nor moto is installed. Run infra/test once.")
            warnings.warn("SeaweedFS is not installed, so moto's server stands in for S3.", stacklevel=2)
        self.bind = bind
        self.port = free_port()
        self.endpoint = f"http://{bind}:{self.port}"
        inner = ["s3.port.grpc", *(f"{part}.{port}" for part in _PARTS for port in ("port", "port.grpc"))]
        self._ports = {"s3.port": self.port} | {name: free_port() for name in inner}
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,  # or one in the developer's shell would win
            "AWS_ACCESS_KEY_ID": "sandfleet-test",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_SESSION_TOKEN": "",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self._session = boto3.Session(
            self.env["AWS_ACCESS_KEY_ID"], self.env["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1"
        )

    def url(self, prefix=""):
        return f"s3://{self.bucket}/{prefix}".removesuffix("/")

    def client(self):
        """Return a boto3 client, for looking behind the product's back."""
        config = Config(
            defaults_mode="legacy",  # "auto" would ask the instance metadata service
            retries={"total_max_attempts": 1},
            read_timeout=scaled(30),
            proxies={},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return self._session.client("s3", endpoint_url=self.endpoint, config=config)

    def wait_until_warm(self):
        with closing(self.client()) as client:
            client.put_object(Bucket=self.bucket, Key=".warm", Body=b"warm")
            client.delete_object(Bucket=self.bucket, Key=".warm")

    def stop(self):
        # SeaweedFS takes over 30 s to end on SIGTERM, and what it acknowledged survives a kill.
        self.kill()

    def kill(self):
        super().kill()
        for port in self._ports.values():  # SeaweedFS puts a socket in /tmp for each port
            for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket.unlink(missing_ok=True)

    def _command(self):
        if not self.real:
            return [sys.executable, "-m", "moto.server", "--host", self.bind, "--port", str(self.port)]
        keys = {"accessKey": self.env["AWS_ACCESS_KEY_ID"], "secretKey": self.env["AWS_SECRET_ACCESS_KEY"]}
        identities = self.folder / "identities.json"
        identities.write_text(
            json.dumps({"identities": [{"name": "test", "credentials": [keys], "actions": ["Admin"]}]})
        )
        options = {
            "dir": self.folder,
            # Only the S3 gateway checks credentials, so all else stays on loopback.
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": self.bind,
            "s3": "true",
            "s3.config": identities,
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.peers": "none",  # no election to wait for
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 200,
            "volume.minFreeSpace": "100MiB",
            "volume.preStopSeconds": 0,
            **self._ports,
        }
        return [
            self._weed,
            "-logtostderr",
            "server",
            *(f"-{name}={value}" for name, value in options.items()),
        ]

    def _environment(self):
        # SeaweedFS would take AWS variables for another identity, and read settings from the home folder.
        return {"PATH": os.environ["PATH"], "HOME": str(self.folder)} if self.real else os.environ | self.env

    def _answers(self):
        # The gateway answers before the volumes do, so only reading an object shows that it is up.
        with suppress(BotoCoreError, ClientError), closing(self.client()) as client:
            present = {bucket["Name"] for bucket in client.list_buckets()["Buckets"]}
            for bucket in {self.bucket, _PROBE["Bucket"]} - present:
                client.create_bucket(Bucket=bucket)
            if not client.list_objects_v2(Bucket=_PROBE["Bucket"]).get("Contents"):
                client.put_object(**_PROBE, Body=b"ready")
            return client.get_object(**_PROBE)["Body"].read() == b"ready"
        return False
