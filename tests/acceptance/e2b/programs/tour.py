"""What any version of E2B's Python SDK must be able to do."""

from e2b import CommandExitException, Sandbox, SandboxQuery

box = Sandbox.create("code", metadata={"tour": "python"}, envs={"A": "1"}, request_timeout=600)
box.files.write("/tmp/tour/in.txt", "héllo")
print(box.commands.run("cat /tmp/tour/in.txt; echo $A").stdout.strip())
print([each.name for each in box.files.list("/tmp/tour")])
try:
    box.commands.run("exit 3")
except CommandExitException as error:
    print(error.exit_code)
cat = box.commands.run("cat", background=True, stdin=True)
box.commands.send_stdin(cat.pid, "x")
print(cat.kill())
box.beta_pause()
print([each.state.value for each in Sandbox.list(SandboxQuery(metadata={"tour": "python"})).next_items()])
again = Sandbox.connect(box.sandbox_id)
print(again.commands.run("true").stdout + again.files.read("/tmp/tour/in.txt"))
print(box.kill(), box.is_running())
