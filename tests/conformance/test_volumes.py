"""A volume's stored files come through the spare drive, beside the read-only inputs."""

SHAPE = {"template": "base", "memory": "128M", "disk": "256M"}
VOLUMES = [{"name": "conformance", "path": "/data"}]
CHECK = "echo 3 > /proc/sys/vm/drop_caches; md5sum -c /data/sum"


def test_a_volume_reads_back_in_a_new_vm_and_after_a_freeze(fleet, tmp_path):
    write = "head -c 3m /dev/urandom > /data/file && md5sum /data/file > /data/sum"
    assert fleet.run(write, volumes=VOLUMES, **SHAPE).state == "succeeded"
    (tmp_path / "fixed").write_text("fixed\n")
    inputs = [{"source": tmp_path / "fixed", "path": "/fixed", "read_only": True}]
    job = fleet.run("true", volumes=VOLUMES, inputs=inputs, after="freeze", **SHAPE)
    more = [{"name": "conformance", "path": "/again", "mode": "read_only"}]
    with fleet.sandbox(from_=job.id, volumes=more, idle_timeout=0) as box:
        shown = box.exec(f"{CHECK}; cat /fixed; cmp /data/file /again/file && echo same").stdout
        assert shown == b"/data/file: OK\nfixed\nsame\n"
