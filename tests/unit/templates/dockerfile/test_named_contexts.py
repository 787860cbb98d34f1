"""Further contexts, which `--from` names."""

import io
import tarfile

import pytest

from sandfleet import InvalidRequest, TooLarge
from sandfleet_templates.rootfs import ImageLimits
from tests.support import builds
from tests.support.builds import build_without_vm


def build(folder, text, compression="", content=b"hello", keep=None):
    with tarfile.open(path := folder / "more.tar", f"w:{compression}") as tar:
        (member := tarfile.TarInfo("site/index.txt")).size = len(content)
        tar.addfile(member, io.BytesIO(content))
    path.write_bytes(path.read_bytes()[:keep])
    return build_without_vm(folder, text, {}, tars={"more": path})


@pytest.mark.parametrize("compression", ["", "gz"])
def test_a_copy_reads_one_that_is_plain_or_compressed(tmp_path, compression):
    assert (
        build(tmp_path, "FROM scratch\nCOPY --from=more site /srv", compression).read("srv/index.txt")
        == b"hello"
    )


def test_one_is_no_base(tmp_path):
    with pytest.raises(InvalidRequest, match="only `--from` can name"):
        build(tmp_path, "FROM more")


def test_one_that_is_cut_short_fails_at_its_line(tmp_path):
    with pytest.raises(InvalidRequest, match="line 2, COPY: The context more is truncated"):
        build(tmp_path, "FROM scratch\nCOPY --from=more site /srv", "gz", keep=40)


def test_one_cannot_unpack_to_more_than_an_image_may_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(builds, "ImageLimits", lambda: ImageLimits(1 << 20))
    with pytest.raises(TooLarge, match="holds more than the limit of 1 MiB"):
        build(tmp_path, "FROM scratch\nCOPY --from=more site /srv", "gz", bytes(4 << 20))
