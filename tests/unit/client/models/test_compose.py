import pytest

from sandfleet import InvalidRequest, JobSpec
from sandfleet.models.compose.images import checked_images, stack_images
from sandfleet.models.compose.project import ComposeProject
from sandfleet.models.compose.refusals import missing_secrets, refusals
from sandfleet.models.templates import Recipe, ServiceBuild

GIB = str(2**30)


def project(*services, **others):
    named = {name: {"image": "a", **each} for name, each in zip("abcdef", services, strict=False)}
    return ComposeProject.parse({"services": named, **others})


def bind(source):
    return {"volumes": [{"type": "bind", "source": source}]}


@pytest.mark.parametrize(
    ("services", "size"),
    [
        ([{}], (2, 2560)),
        ([{}, {}, {}], (2, 3584)),
        ([{"mem_limit": GIB, "cpus": 0.5}], (1, 1536)),
        ([{"mem_limit": GIB, "cpus": 2.5}, {"mem_limit": "-1"}], (3, 3584)),
        ([{"deploy": {"replicas": 3, "resources": {"limits": {"cpus": "1", "memory": GIB}}}}], (3, 3584)),
    ],
)
def test_the_size_follows_from_the_limits(services, size):
    assert project(*services).size[:2] == size


@pytest.mark.parametrize(
    ("service", "expects"),
    [
        ({"network_mode": "none"}, False),
        ({"network_mode": "service:b"}, False),
        ({"networks": {"inner": None}}, False),
        ({"networks": {"inner": None, "default": None}}, True),
        ({"network_mode": "host"}, True),
    ],
)
def test_the_internet_is_expected_where_docker_would_give_it(service, expects):
    assert project(service, networks={"inner": {"internal": True}, "default": {}}).expects_internet == expects


@pytest.mark.parametrize(
    ("service", "others", "says"),
    [
        ({"runtime": "nvidia"}, {}, "services.a.runtime"),
        ({"devices": ["/dev/kvm:/dev/kvm"]}, {}, "/dev/kvm"),
        ({"devices": [{"source": "/dev/sda", "target": "/dev/fuse"}]}, {}, "/dev/sda"),
        ({"gpus": [{"count": -1}]}, {}, "services.a.gpus"),
        ({"platform": "linux/arm64"}, {}, "linux/arm64"),
        (bind("/srv/stack/../../etc"), {}, "outside"),
        (bind("/srv/stacks"), {}, "outside"),
        ({"image": "a\nRUN b"}, {}, "not the name of an image"),
        ({"build": {"context": "https://git.test/a.git"}}, {}, "clone it"),
        ({"build": {"context": "/srv/stack", "ssh": ["default"]}}, {}, "build.ssh"),
        ({}, {"networks": {"n": {"external": True}}}, "networks.n"),
        ({}, {"secrets": {"s": {"file": "/root/key"}}}, "secrets.s: /root/key is outside"),
        ({}, {"volumes": {"v": {"driver_opts": {"o": "ro,bind", "device": "/etc"}}}}, "/etc is outside"),
        ({}, {"volumes": {"v": {"driver_opts": {"type": "nfs"}}}}, "nfs"),
    ],
)
def test_what_a_vm_cannot_give_is_refused_by_name(service, others, says):
    assert [says in each.message for each in refusals(project(service, **others))] == [True]


def test_what_the_vm_has_itself_is_accepted():
    service = {"devices": ["/dev/net/tun"], "runtime": "runc", "privileged": True, **bind("/run/docker.sock")}
    assert not refusals(project(service))


def images_of(services, **dockerfiles):
    for name in dockerfiles:
        services[name] = {**services.get(name, {}), "build": {"context": "/srv/stack", "args": {"A": "$$1"}}}
    builds = {name: {"dockerfile": text} for name, text in dockerfiles.items()}
    compose = {"project": {"name": "p", "services": services}, "builds": builds}
    return list(checked_images(Recipe.parse({"dockerfile": "FROM docker", "compose": compose})).values())


def test_each_image_is_made_once_and_after_those_that_it_is_built_on():
    services = {
        "app": {},
        "base": {"image": "team/base"},
        "db": {"image": "pg"},
        "copy": {"image": "pg:latest"},
    }
    images = images_of(
        services | {"job": {"image": "p-app"}}, app="FROM team/base:latest", base="FROM team/base"
    )
    assert [(each.name, each.services, each.outside) for each in images] == [
        ("team/base", ["base"], ["team/base"]),
        ("pg", ["db", "copy"], ["pg"]),
        ("p-app", ["app", "job"], []),
    ]
    assert images[0].recipe.args == {"A": "$1"}


def test_a_further_tag_of_a_build_is_that_image_and_is_not_pulled():
    build = {"context": "/srv/stack", "tags": ["team/app:1"]}
    found = stack_images(
        project({"build": build}, {"image": "team/app:1"}), {"a": ServiceBuild(dockerfile="FROM base")}, {}
    )
    assert [(each.services, each.outside) for each in found.values()] == [(["a", "b"], ["base"])]


def test_a_build_needs_a_stored_secret_for_each_id_that_the_file_gives_it():
    secrets = [{"source": "given"}, {"source": "file", "target": "npmrc"}]
    [problem] = missing_secrets(project({"build": {"secrets": secrets}}), {"given", "file"})
    assert problem.message.endswith("pass --secret npmrc=NAME")


def test_images_that_are_built_on_each_other_are_refused():
    with pytest.raises(InvalidRequest, match="built on each other"):
        images_of({}, a="FROM p-b", b="FROM p-a")


def test_a_job_in_a_service_cannot_have_mounts():
    fixed = {"source": "s3://bucket/a", "path": "a", "read_only": True}
    with pytest.raises(InvalidRequest, match="takes no new mounts"):
        JobSpec.parse({"command": "true", "service": "db", "inputs": [fixed]})
