// The same with the JavaScript SDK.
import { CommandExitError, Sandbox } from "e2b";

const metadata = { tour: "javascript" };
const box = await Sandbox.create("code", { metadata, envs: { A: "1" }, requestTimeoutMs: 600_000 });
await box.files.write("/tmp/tour/in.txt", "héllo");
console.log((await box.commands.run("cat /tmp/tour/in.txt; echo $A")).stdout.trim());
console.log(`['${(await box.files.list("/tmp/tour")).map((each) => each.name)}']`);
await box.commands.run("exit 3").catch((error) => error instanceof CommandExitError && console.log(error.exitCode));
const cat = await box.commands.run("cat", { background: true, stdin: true });
await box.commands.sendStdin(cat.pid, "x");
const spelled = (value) => (value ? "True" : "False");
console.log(spelled(await cat.kill()));
await box.betaPause();
console.log(`['${(await Sandbox.list({ query: { metadata } }).nextItems()).map((each) => each.state)}']`);
console.log(await (await Sandbox.connect(box.sandboxId)).files.read("/tmp/tour/in.txt"));
console.log(spelled(await Sandbox.kill(box.sandboxId)), spelled(await box.isRunning()));
