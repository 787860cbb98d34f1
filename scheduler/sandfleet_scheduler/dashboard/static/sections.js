// The pages. Each takes `{id, parameters, signal}`, and returns its elements. Those with a `key` are in the navigation.

import { running, search, waiting } from "./pages/across.js";
import { batch, batches } from "./pages/batches.js";
import { job } from "./pages/job.js";
import { jobs } from "./pages/jobs.js";
import { overview } from "./pages/overview.js";
import { sandbox, sandboxes } from "./pages/sandboxes.js";
import { template, templates } from "./pages/templates.js";
import { usage } from "./pages/usage.js";
import { volume, volumes } from "./pages/volumes.js";
import { workers } from "./pages/workers.js";

export const PAGES = [
  { path: "", title: "Overview", key: "o", all: overview },
  { path: "jobs", title: "Jobs", key: "j", all: jobs, one: job, ids: /^job_[0-9a-f]{25}$/ },
  { path: "batches", title: "Batches", key: "b", all: batches, one: batch, ids: /^bat_[0-9a-f]{25}$/ },
  { path: "sandboxes", title: "Sandboxes", key: "s", all: sandboxes, one: sandbox, ids: /^sbx_[0-9a-f]{25}$/ },
  { path: "templates", title: "Templates", key: "t", all: templates, one: template, ids: /^[a-z0-9][a-z0-9._-]*$/ },
  { path: "volumes", title: "Volumes", key: "v", all: volumes, one: volume, ids: /^\w[\w.@+=-]*$/ },
  { path: "usage", title: "Usage", key: "u", all: usage },
  { path: "workers", title: "Workers", key: "w", all: workers },
  { path: "search", title: "Search", all: search },
  { path: "waiting", title: "Queued", all: waiting },
  { path: "running", title: "Running", all: running },
];

export const SECTIONS = PAGES.filter(({ key }) => key);
