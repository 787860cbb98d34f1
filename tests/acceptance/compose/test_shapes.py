"""Stacks of six shapes, each built, started and asked whether it does what its file says."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import wait_until
from tests.support.stacks import BUSYBOX, UNTIL_HEALTHY, output, succeeded, write_files

pytestmark = pytest.mark.full

SHAPES = {
    "order": {
        "compose.yaml": f"""
        services:
          db:
            image: busybox
            command: sh -c 'mkdir /www; sleep 5; echo filled > /www/state; exec httpd -f -h /www'
            healthcheck: {{test: "test -e /www/state", {UNTIL_HEALTHY}}}
          app:
            image: busybox
            command: sh -c 'wget -qO /first-answer db/state; exec sleep 1000000'
            depends_on: {{db: {{condition: service_healthy}}}}
        """
    },
    "networks": {
        "compose.yaml": """
        include: [vault/compose.yaml]
        services:
          agent: {image: busybox, command: sleep 1000000, networks: [front]}
          proxy: {image: busybox, command: httpd -f -h /etc, networks: [front, back]}
        networks: {front: {internal: true}}
        """,
        "vault/compose.yaml": """
        services:
          vault: {image: busybox, command: httpd -f -h /site, networks: [back], volumes: ["./site:/site:ro"]}
        networks: {back: {internal: true}}
        """,
        "vault/site/flag": "the flag\n",
    },
    "volume": {
        "compose.yaml": """
        services:
          seed: {image: busybox, command: "sh -c 'echo seeded > /data/row'", volumes: ["data:/data"]}
          writer: {image: busybox, command: sleep 1000000, volumes: ["data:/data"], restart: always}
          reader: {image: busybox, command: sleep 1000000, volumes: ["data:/shared:ro"]}
        volumes: {data: }
        """
    },
    "privileged": {
        "compose.yaml": """
        x-idle: &idle {image: busybox, command: sleep 1000000, network_mode: none}
        services:
          admin: {<<: *idle, privileged: true}
          plain: {<<: *idle, cap_drop: [CHOWN], security_opt: [no-new-privileges], ulimits: {nofile: 100}}
        """
    },
    "build": {
        "compose.yaml": """
        services:
          app:
            build: {context: app, target: final, args: {WORD: "${WORD}"}}
            network_mode: none
          base:
            build: {dockerfile_inline: "FROM busybox\\nENV LEVEL=base"}
            image: team/base
            network_mode: none
            scale: 0
        """,
        ".env": "WORD=stressed\n",
        "app/Dockerfile": """
        FROM team/base AS final
        ARG WORD
        COPY note /
        RUN echo $WORD | rev > /reversed
        USER nobody
        WORKDIR /tmp
        HEALTHCHECK --interval=1h --timeout=5m --start-period=30m --start-interval=2s CMD touch /tmp/checked
        CMD ["sleep", "1000000"]
        FROM missing.test/unused
        """,
        "app/note": "copied\n",
    },
    "entrypoint": {
        "compose.yaml": f"""
        services:
          app:
            image: {BUSYBOX}
            entrypoint: [sh, /entry.sh]
            command: [first, "costs $$5"]
            init: true
            network_mode: none
            env_file: app.env
            environment: [BARE]
            volumes: ["./entry.sh:/entry.sh:ro"]
            secrets: [in_file, in_variable]
        secrets:
          in_file: {{file: password.txt}}
          in_variable: {{environment: TOKEN}}
        """,
        ".env": "BARE=from-dotenv\nHOST=db\nTOKEN=a-token\n",
        "app.env": "URL=postgres://${HOST}/app\n",
        "entry.sh": 'printf "%s\\n" "$@" "$URL" "$BARE" > /started; exec sleep 1000000\n',
        "password.txt": "a-password\n",
    },
}


@pytest.fixture(scope="module")
def stacks(fleet, tmp_path_factory):
    """For each shape, the future of a sandbox."""
    folder = tmp_path_factory.mktemp("shapes")

    def start(name):
        file = write_files(folder / name, SHAPES[name])
        return fleet.sandbox(
            template=succeeded(fleet.build_template(name, compose=file, cpus=1, memory="1G"))
        )

    with ThreadPoolExecutor(4) as pool:
        futures = {name: pool.submit(start, name) for name in SHAPES}
        yield futures
    for future in futures.values():
        if not future.exception():
            future.result().destroy()


def test_a_service_starts_only_once_the_one_that_it_needs_is_healthy(stacks):
    assert stacks["order"].result().read("/first-answer", service="app") == b"filled\n"


def test_a_service_reaches_only_those_on_its_networks(stacks):
    box = stacks["networks"].result()
    assert output(box, "wget -qO- proxy/motd", service="agent") == "from the image\n"
    assert output(box, "wget -qO- vault/flag", service="proxy") == "the flag\n"
    address = output(box, "hostname -i", service="vault").strip()
    assert output(box, f"wget -qO- {address}/flag", service="proxy") == "the flag\n"
    assert box.exec(f"wget -qO- {address}/flag", service="agent", timeout=20).exit_code


def test_services_share_a_volume_that_a_finished_one_has_filled(stacks):
    box = stacks["volume"].result()
    output(box, "echo written >> /data/row", service="writer")
    assert box.read("/shared/row", service="reader") == b"seeded\nwritten\n"
    assert b"Read-only" in box.exec("touch /shared/x", service="reader").stderr
    assert "it is not running; its last exit code was 0" in box.exec("true", service="seed").reason


def test_only_a_privileged_service_has_privileges(stacks):
    box = stacks["privileged"].result()
    for command in ("mount -t tmpfs none /root", "unshare -U true", "chown 5 /etc/motd", "head -c1 /dev/vdb"):
        output(box, command, service="admin")
        assert box.exec(command, service="plain").exit_code, command
    facts = "grep -E '^(Cap|Seccomp|NoNewPrivs|[UG]id|Groups)' /proc/self/status; ulimit -n"
    by_docker = output(box, ["docker", "compose", "exec", "-T", "plain", "sh", "-c", facts])
    assert output(box, facts, service="plain") == by_docker
    assert by_docker.endswith("\n100\n")


def test_a_service_is_built_on_another_and_keeps_its_images_settings(stacks):
    said = output(
        stacks["build"].result(), "cat /note /reversed; echo $LEVEL $(whoami) $PWD; ls", service="app"
    )
    assert said == "copied\ndesserts\nbase nobody /tmp\nchecked\n"


def test_an_entry_point_gets_its_arguments_variables_and_secrets(stacks):
    said = output(stacks["entrypoint"].result(), "cat /started /run/secrets/*", service="app")
    assert said == "first\ncosts $5\npostgres://db/app\nfrom-dotenv\na-password\na-token"


def test_a_stack_comes_up_again_on_its_kept_disk(fleet, stacks):
    box = stacks["volume"].result()
    box.write("/own", "kept", service="writer")
    with fleet.sandbox(from_=box.snapshot().id, disk_only=True) as booted:
        assert booted.read("/own", service="writer") == b"kept"
        wait_until(lambda: booted.read("/shared/row", service="reader") == b"seeded\n", "the seed")
