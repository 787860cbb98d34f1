// Run a job from TypeScript, on types that are generated from the server's own description:
//
//     npm install openapi-fetch openapi-typescript typescript@5 @types/node
//     npx openapi-typescript "$SANDFLEET_URL/openapi.json" --output sandfleet.d.ts
//     npx tsc --strict --module nodenext run.mts && node run.mjs

import createClient from "openapi-fetch";
import type { components, paths } from "./sandfleet.js";

const fleet = createClient<paths>({
  baseUrl: process.env.SANDFLEET_URL,
  headers: { authorization: `Bearer ${process.env.SANDFLEET_TOKEN}` },
});

async function run(body: components["schemas"]["JobSpec-Input"]) {
  let { data: job, error } = await fleet.POST("/v1/jobs", { body });
  while (job && !job.finished_at) {
    const params = { path: { job_id: job.id }, query: { wait: 30 } };
    ({ data: job, error } = await fleet.GET("/v1/jobs/{job_id}", { params }));
  }
  if (!job) throw new Error(error?.detail);
  return job;
}

const first = await run({ command: "echo $((6 * 7))" });
const second = await run({ command: ["echo", "hello"], template: "base", memory: "128M", labels: { from: "ts" } });
for (const job of [first, second]) console.log(job.state, job.stdout.trim());
