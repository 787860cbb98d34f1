import secrets

from tests.support.cluster import SMALL, Cluster, sandfleet


def restart(cluster, **keys):
    for part in (*cluster.servers, *cluster.workers):
        part.settings |= keys
        part.stop()
        part.start()


def test_secrets_snapshots_and_webhook_secrets_outlive_the_fleet_key(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add_server()
        cluster.add_worker()
        old, new = cluster.env["SANDFLEET_FLEET_KEY"], secrets.token_hex(32)
        signing = cluster.call("GET", "/v1/tenants/default/webhook-secret")
        with (
            cluster.client() as fleet,
            fleet.sandbox(secrets=fleet.set_secret("KEY", "hunter2").name, **SMALL) as box,
        ):
            box.write("file", "kept")
            box.freeze()

            [server] = cluster.servers
            server.settings |= {"fleet_key": new, "old_fleet_key": old}
            server.stop()
            server.start()
            assert box.read("file") == b"kept", "a server with both keys reaches a worker with the old one"
            box.freeze()

            restart(cluster, fleet_key=new, old_fleet_key=old)
            env = {**cluster.env, "SANDFLEET_FLEET_KEY": new}
            sandfleet("key", "rotate", env={**env, "SANDFLEET_OLD_FLEET_KEY": old}, check=True)
            cluster.workers[0].stop()
            cluster.workers.clear()
            restart(cluster, old_fleet_key="")
            cluster.add_worker("fresh", fleet_key=new)
            assert box.exec('cat file; test "$KEY" = hunter2 && echo " and the secret"').stdout == (
                b"kept and the secret\n"
            )
        assert cluster.call("GET", "/v1/tenants/default/webhook-secret") == signing
        assert b"is not the key of the fleet" in sandfleet("key", "rotate", env=cluster.env).stderr
