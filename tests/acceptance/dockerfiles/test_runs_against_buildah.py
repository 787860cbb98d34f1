"""The Dockerfiles that need VMs give the image that buildah gives, but where BuildKit differs from it."""

import pytest

from tests.support.buildah import Buildah, assert_same, need_buildah
from tests.support.dockerfile_cases import SECRET, WITH_VM
from tests.support.templates import image_of, template


@pytest.fixture(scope="module")
def buildah(tmp_path_factory, layout):
    need_buildah()
    return Buildah(tmp_path_factory.mktemp("buildah"), layout)


@pytest.mark.parametrize("name", WITH_VM)
@pytest.mark.full
def test_both_builders_give_the_same_image(buildah, cluster, internet, site, tmp_path, name):
    context = (case := WITH_VM[name]).write(tmp_path / "context")
    (tmp_path / "token").write_text(SECRET)
    web = [f"--allow=a.test:{site.port}", f"--build-arg=WEB=http://a.test:{site.port}"]
    template(cluster, "build", "compared", context, *case.flags, *web, "--secret=token=STORED")
    theirs = [
        f"--secret=id=token,src={tmp_path}/token",
        f"--build-arg=WEB=http://{internet.address}:{site.port}",
    ]
    assert_same(case, buildah.build(context, *case.flags, *theirs), *image_of(cluster, "compared"))
