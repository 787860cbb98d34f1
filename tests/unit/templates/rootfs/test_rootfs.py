import io
import random
import tarfile
import threading

import pytest

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet_templates.rootfs import Cancelled, ImageBuilder, ImageLimits
from sandfleet_templates.rootfs.nodes import walk
from tests.support.tars import assert_sound, debugfs, file, folder, link, tar


def build(tmp_path, *layers, limits=None, **options):
    with ImageBuilder(tmp_path / "image", limits) as image:
        for layer in layers:
            image.add_tar(layer, **options)
        paths = [b"/".join(parts).decode() for parts, _ in walk(image.names.root)]
        image.finish()
    assert_sound(tmp_path / "image")
    assert [path.name for path in tmp_path.iterdir()] == ["image"]
    return paths


def test_an_empty_image_is_sound(tmp_path):
    assert build(tmp_path, tar()) == []


def test_names_and_links_stay_inside_the_image(tmp_path):
    entries = [link("up", "../../.."), file("up/a"), link("d/abs", "/e"), file("d/abs/b"), file("../../c")]
    assert build(tmp_path, tar(*entries)) == ["a", "c", "d", "d/abs", "e", "e/b", "up"]


def test_whiteouts_hide_only_earlier_layers_and_leave_no_content(tmp_path):
    lower = tar(file("a/old"), file("a/sub/old"), file("gone", b"hush" * 5000), file("kept", b"k" * 9000))
    upper = tar(file("a/sub/new"), file("a/.wh..wh..opq"), file(".wh.gone"), file("b"), file(".wh.b"))
    assert build(tmp_path, lower, upper, whiteouts=True) == ["a", "a/sub", "a/sub/new", "b", "kept"]
    assert b"hush" not in (tmp_path / "image").read_bytes()
    assert debugfs(tmp_path / "image", "cat kept") == b"k" * 9000


def test_beneath_a_path_hard_links_follow_and_whiteouts_are_plain_files(tmp_path):
    entries = tar(folder("."), file(".wh.a", b"1"), link("../b", ".wh.a", tarfile.LNKTYPE))
    assert build(tmp_path, entries, beneath="/in") == ["in", "in/.wh.a", "in/b"]
    assert b"Links: 2" in debugfs(tmp_path / "image", "stat in/b")


def test_random_layers_give_sound_and_repeatable_images(tmp_path):
    def layers(seed):
        dice = random.Random(seed)
        for _ in range(4):
            names = ["/".join(dice.choices("abc", k=dice.randint(0, 3))) for _ in range(40)]
            last = ["f", "g", ".wh.f", ".wh.a", ".wh..wh..opq"]
            yield tar(
                *(file(f"{n}/{dice.choice(last)}", dice.randbytes(dice.randrange(9000))) for n in names)
            )

    for seed in range(3):
        build(tmp_path, *layers(seed), whiteouts=True)
        first = (tmp_path / "image").read_bytes()
        build(tmp_path, *layers(seed), whiteouts=True)
        assert (tmp_path / "image").read_bytes() == first


WHOLE = tar(file("a", b"x" * 600), file("b")).getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        *((io.BytesIO(WHOLE[:cut]), "truncated") for cut in (0, 100, 700, 1200, 1536, 1600, 2048)),
        (io.BytesIO(WHOLE[:1536] + b"?" * 2048), "damaged"),
        (tar(file("a", pax_headers={"comment": "x" * 2**20})), "larger than 1 MiB"),
        (tar(file("a", pax_headers={"SCHILY.xattr.user.a": "x" * 5000})), "'a'.*4 KiB"),
        (tar(file("n" * 256)), "255 bytes"),
        (tar(file("a"), file("a/b")), "in its path"),
        (tar(link("a", "a"), file("a/b")), "loop"),
        (tar(link("a", "/etc/passwd", tarfile.LNKTYPE)), "hard link"),
        (tar(file(".")), "must be a folder"),
    ],
)
def test_a_bad_archive_is_refused_and_leaves_nothing(tmp_path, data, cause):
    with pytest.raises(InvalidRequest, match=cause):
        build(tmp_path, data)
    assert not list(tmp_path.iterdir())


def test_limits_are_refused_from_the_header(tmp_path):
    huge = tarfile.TarInfo("huge")
    huge.size = 1 << 40
    with pytest.raises(TooLarge, match="32768 MiB"):
        build(tmp_path, io.BytesIO(huge.tobuf()))
    with pytest.raises(TooLarge, match="limit of 3"):
        build(tmp_path, tar(file("a/b/c/d")), limits=ImageLimits(entries=3))
    with (
        ImageBuilder(tmp_path / "image", ImageLimits(size=3)) as image,
        pytest.raises(TooLarge, match="3 bytes"),
    ):
        image.add_file("a", io.BytesIO(b"four"))


def test_cancelling_leaves_nothing(tmp_path):
    cancel = threading.Event()
    with ImageBuilder(tmp_path / "image", cancel=cancel) as image:
        image.add_tar(tar(file("a")))
        cancel.set()
        with pytest.raises(Cancelled):
            image.finish()
    assert not list(tmp_path.iterdir())
