import os

import pytest

from sandfleet_templates.agent.boot.init_layer import InitLayer, resolve


@pytest.fixture
def image(tmp_path):
    (tmp_path / "image/usr/lib").mkdir(parents=True)
    (tmp_path / "image/file").touch()
    links = {"lib": "usr/lib", "usr/top": "/lib", "up": "../../usr", "loop": "loop", "tmp": "/dev/shm"}
    for name, target in links.items():
        (tmp_path / "image" / name).symlink_to(target)
    return tmp_path / "image"


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("/lib/modules", "/usr/lib/modules"),
        ("/usr/top/../new", "/usr/new"),
        ("/up/lib", "/usr/lib"),
        *((path, None) for path in ("/loop", "/file", "/file/a", "/tmp", "/lib/../..")),
    ],
)
def test_links_lead_where_they_do_within_the_image(image, path, found):
    assert resolve(str(image), path) == found


def test_folders_look_like_the_images_and_optional_parts_can_be_removed(image, tmp_path):
    (folder := tmp_path / "layer").mkdir()
    (image / "usr").chmod(0o2750)
    os.utime(image / "usr", (5, 7))
    layer = InitLayer(str(image), str(folder))
    layer.add_optional_link("/usr/new/link", "target")
    layer.add_optional_link("/usr/link", "target")
    layer.set_mode("/usr", 0o1777)
    os.close(layer.add_file("/etc/hosts", b"kept"))
    assert os.readlink(folder / "usr/new/link") == "target"
    layer.remove_optional()
    assert sorted(str(path.relative_to(folder)) for path in folder.rglob("*")) == ["etc", "etc/hosts", "usr"]
    assert ((folder / "usr").stat().st_mode & 0o7777, (folder / "usr").stat().st_mtime) == (0o2750, 7)
