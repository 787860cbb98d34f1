-- Reading the record of a job or a sandbox, and the fence around its current attempt.

-- All of a job but its bulky fields, or nil.
local JOB_FIELDS = {
  'id', 'tenant', 'state', 'seq', 'lane', 'cpus', 'memory', 'disk', 'attempts', 'retries', 'retried',
  'max_faults', 'faults', 'backoff', 'worker', 'lease', 'token', 'deliveries', 'cancel', 'webhook',
  'queued', 'finished', 'sandbox', 'live', 'source', 'pending', 'resume', 'roomless', 'parent', 'keep', 'initial',
  'batch', 'item', 'let_in', 'unused_memory', 'waits', 'when', 'not_before', 'start_by', 'group', 'sources', 'volumes',
  'grader', 'grades', 'paused', 'counts_as',
}
local function load_job(id)
  local values, job = call('HMGET', key('job', id), unpack(JOB_FIELDS)), {slots = 1, key = key('job', id)}
  for i, name in ipairs(JOB_FIELDS) do job[name] = values[i] or nil end
  return job.id and job or nil
end

-- The job, only while `args.token` is that of its current attempt. This is the fence.
local function fenced_job()
  local job = load_job(args.id)
  return job and job.token == args.token and job or nil
end

local function kind_of(job) return job.sandbox and 'sandbox' or 'job' end

-- The versions of its tenant's templates that a job holds, as ids by NAME@VERSION.
local function versions_of(job) return cjson.decode(call('HGET', job.key, 'versions') or '{}') end

-- A job gets the builds of stock templates that were current at this time.
local function pinned_at(job)
  local created = tonumber(call('HGET', job.key, 'created'))
  local batch = job.batch or job.grades and call('HGET', key('job', job.grades), 'batch')
  return math.min(created, tonumber(batch and call('HGET', key('batch', batch), 'began') or created))
end

-- A sandbox's next start belongs to the trace of the request that asks for it, and to no earlier one.
local function follow_trace(job)
  if args.trace then call('HSET', job.key, 'trace', args.trace) else call('HDEL', job.key, 'trace') end
end

-- A suspension is not a new attempt.
local function next_attempt(job) return job.attempts + (job.resume and 0 or 1) end

-- The token in an attempt's object keys is that of its first claim, also after a suspension.
local function log_token(job) return string.match(call('HGET', job.key, 'log:' .. job.attempts), '%S+') end

-- `pair` is a sandbox and a key that got an access token of the E2B front for it.
local function forget_access(tenant, pair)
  call('ZREM', key('access'), pair)
  call('ZREM', key('access', tenant), pair)
end
