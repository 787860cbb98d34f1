"""SeaweedFS on a volume that the Compose file has prepared, whose disk is copied with nothing flushed."""

import os
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.support.s3 import S3Server, find_tool

FLUSH_WRITES = Path(__file__).parents[3] / "infra/flush-writes"


@contextmanager
def mounted(image):
    (folder := image.with_suffix("")).mkdir()
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


@pytest.mark.full
def test_every_acknowledged_object_outlives_a_power_cut(tmp_path):
    if os.geteuid() or not os.path.exists("/dev/loop-control") or not find_tool("weed"):
        pytest.skip("it needs root, loop devices and SeaweedFS")
    disk, after = tmp_path / "disk.img", tmp_path / "after.img"
    objects = {f"object-{size}": os.urandom(size) for size in (1, 1000, 100_000, 10_000_000)}
    subprocess.run(["mke2fs", "-q", "-t", "ext4", disk, "2G"], check=True)
    with mounted(disk) as volume:
        subprocess.run([FLUSH_WRITES, volume], check=True)
        with S3Server(volume) as s3, closing(s3.client()) as client:
            for key, data in objects.items():
                client.put_object(Bucket=s3.bucket, Key=key, Body=data)
            s3.kill()
            # The image has only what the file system has sent to its device.
            subprocess.run(["cp", "--sparse=always", disk, after], check=True)
    with mounted(after) as volume, S3Server(volume) as s3, closing(s3.client()) as client:
        for key, data in objects.items():
            assert client.get_object(Bucket=s3.bucket, Key=key)["Body"].read() == data, key


def test_a_volume_that_cannot_be_marked_is_an_error_unless_accepted(tmp_path):
    def flush(**env):
        argv = [FLUSH_WRITES, tmp_path / "absent"]
        return subprocess.run(argv, env={"PATH": os.environ["PATH"], **env}, capture_output=True, text=True)

    refused = flush()
    assert (refused.returncode, "S3_FLUSH=false" in refused.stderr) == (1, True)
    assert flush(S3_FLUSH="false").returncode == 0
