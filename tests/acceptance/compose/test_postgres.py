"""An application and its PostgreSQL fork, freeze and move as one."""

import os

import httpx
import pytest

from tests.support.cluster import Cluster
from tests.support.containers import debian_image
from tests.support.processes import scaled
from tests.support.stacks import UNTIL_HEALTHY, output, succeeded, write_files

pytestmark = [pytest.mark.full, pytest.mark.skipif(os.geteuid() != 0, reason="making its image needs root")]

PROGRAMS = "/usr/lib/postgresql/15/bin"
FILES = {
    "compose.yaml": f"""
    services:
      db:
        image: postgres.test/postgres:15
        user: postgres
        command: >
          {PROGRAMS}/postgres --config-file=/etc/postgresql/15/main/postgresql.conf
          --listen-addresses=* --hba-file=/hba.conf --ssl=off
        volumes: ["./hba.conf:/hba.conf:ro", "data:/var/lib/postgresql"]
        healthcheck: {{test: "{PROGRAMS}/pg_isready -h localhost", {UNTIL_HEALTHY}}}
      app:
        image: postgres.test/postgres:15
        command: busybox httpd -f -h /site
        environment: {{PGHOST: db, PGUSER: postgres}}
        volumes: ["./site:/site"]
        depends_on: {{db: {{condition: service_healthy}}}}
    volumes: {{data: }}
    """,
    "hba.conf": "host all all all trust\n",
    "site/cgi-bin/add": f"""\
    #!/bin/sh
    printf 'Content-Type: text/plain\\r\\n\\r\\n'
    {PROGRAMS}/psql --quiet --tuples-only --no-align --set word="$QUERY_STRING" << 'END'
    CREATE TABLE IF NOT EXISTS words (id serial, word text);
    INSERT INTO words (word) VALUES (:'word');
    SELECT word FROM words ORDER BY id;
    END
    """,
}
STARTED = [f"{PROGRAMS}/psql", "-tAc", "SELECT pg_postmaster_start_time()"]


def add(box, word):
    with box.forward(80, service="app") as local:
        return httpx.get(f"{local.url}/cgi-bin/add?{word}", trust_env=False, timeout=scaled(120)).text.split()


def test_forks_see_only_their_own_later_rows_and_a_frozen_one_resumes_on_another_worker(tmp_path):
    image = debian_image(tmp_path / "image", ["postgresql", "busybox"])
    file = write_files(tmp_path / "shop", FILES)
    (tmp_path / "shop/site/cgi-bin/add").chmod(0o755)
    with Cluster(tmp_path / "fleet", share_bases=False) as cluster:
        cluster.add_server()
        first = cluster.add_worker(slots=4, cpus=4, memory="6G")
        with cluster.client() as fleet:
            succeeded(fleet.import_template("postgres", image.folder))
            fleet.alias_template("postgres.test/postgres:15", "postgres")
            template = succeeded(fleet.build_template("shop", compose=file, cpus=1, memory="1G"))
            stored = fleet.template("postgres")
            assert stored.exclusive_bytes < stored.shared_bytes / 10  # the stack has the same chunks
            with fleet.sandbox(template=template, idle_timeout=0) as box:
                assert add(box, "before") == ["before"]
                started = output(box, STARTED, service="app")
                children = dict(zip("abc", box.fork(3), strict=True))
                for name, child in children.items():
                    assert add(child, name) == ["before", name]
                for name, child in children.items():
                    assert add(child, "again") == ["before", name, "again"]
                    child.destroy()
                assert add(box, "parent") == ["before", "parent"]

                box.freeze()
                first.stop()
                second = cluster.add_worker(memory="6G")
                assert add(box, "moved") == ["before", "parent", "moved"]
                assert box.status().worker == second.name
                assert output(box, STARTED, service="app") == started
