import io
import json

import pytest

from sandfleet.errors import InvalidRequest
from sandfleet.models.oci.selection import select_image

NAMES = ["hub.test/library/app:1", "hub.test/team/tool:latest", "localhost/own:2", "bare:3"]
NAMES += ["one.test/twice:1", "two.test/twice:1", "one.test/bare:3"]


class File(io.BytesIO):
    def __init__(self, document):
        super().__init__(json.dumps(document).encode())
        self.size = len(self.getvalue())


def chosen(wanted):
    saved = [{"Config": name, "RepoTags": [name], "Layers": []} for name in NAMES]
    files = {name: {"os": "linux", "architecture": "amd64", "author": name} for name in NAMES}
    files["manifest.json"] = saved
    return select_image(lambda name: File(files[name]) if name in files else None, wanted)[0].config.name


def test_an_image_is_found_with_or_without_its_registry():
    for wanted, number in {"app:1": 0, "team/tool": 1, "own:2": 2, "hub.test/library/bare:3": 3}.items():
        assert chosen(wanted) == NAMES[number]
    assert [chosen(name) for name in NAMES] == NAMES


@pytest.mark.parametrize(
    ("wanted", "cause"), [("twice:1", "several"), ("other.test/app:1", "no image"), ("tool", "no image")]
)
def test_no_other_image_is_taken_for_it(wanted, cause):
    with pytest.raises(InvalidRequest, match=cause):
        chosen(wanted)
