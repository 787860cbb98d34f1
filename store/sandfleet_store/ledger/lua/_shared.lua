-- Prepended to every script. ARGV[1] is a JSON object of arguments, and each script returns JSON.
-- Times are milliseconds on Redis's clock, so that no two hosts have to agree on the time.
local args = cjson.decode(ARGV[1])
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local RESOURCES = {'slots', 'cpus', 'memory', 'disk'}

local function key(...) return 'sf:' .. table.concat({...}, ':') end

local function hash(name)
  local flat, fields = call('HGETALL', name), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function due(name, most) return call('ZRANGEBYSCORE', key(name), '-inf', now, 'LIMIT', 0, most) end

-- All of a job but its bulky fields, or nil.
local JOB_FIELDS = {
  'id', 'tenant', 'state', 'seq', 'lane', 'cpus', 'memory', 'disk', 'attempts', 'retries', 'retried',
  'max_faults', 'faults', 'backoff', 'worker', 'lease', 'token', 'deliveries', 'cancel', 'webhook',
  'queued', 'finished',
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

local function announce(topic) call('PUBLISH', key('events'), topic) end

local function nudge(worker) call('PUBLISH', key('nudges', worker), 'renew') end

-- Wakes one scheduler, however many servers there are.
local function wake()
  if call('LLEN', key('wake')) == 0 then call('RPUSH', key('wake'), 1) end
end

local function count(name, by) call('HINCRBY', key('counts'), name, by) end

local function set_state(job, state)
  local change = (state == 'queued' and 1 or 0) - (job.state == 'queued' and 1 or 0)
  call('HINCRBY', key('tenant', job.tenant), 'queued', change)
  call('HSET', job.key, 'state', state)
  job.state = state
end

-- A lane is the queue of the jobs that placement cannot tell apart, in the order of their submission.
local function enter_lane(job)
  call('ZADD', key('lane', job.lane), job.seq, job.id)
  if call('SADD', key('lanes'), job.lane) == 1 then call('HINCRBY', key('tenant', job.tenant), 'lanes', 1) end
  wake()
end

local function leave_lane(job)
  if call('ZREM', key('lane', job.lane), job.id) == 1 and call('EXISTS', key('lane', job.lane)) == 0 then
    call('SREM', key('lanes'), job.lane)
    call('HINCRBY', key('tenant', job.tenant), 'lanes', -1)
  end
end

local function charge(job, sign)
  for _, resource in ipairs(RESOURCES) do
    call('HINCRBY', key('worker', job.worker), 'used_' .. resource, sign * job[resource])
    call('HINCRBY', key('tenant', job.tenant), 'used_' .. resource, sign * job[resource])
  end
end

-- Take a job off its worker, and give the room back.
local function unassign(job)
  charge(job, -1)
  call('SREM', key('assigned', job.worker), job.id)
  call('ZREM', key('unclaimed'), job.id)
  call('HDEL', job.key, 'worker', 'lease', 'token', 'deliveries')
  wake()
end

-- Return a job that its worker never claimed. That costs it no attempt.
local function take_back(job)
  call('HSET', job.key, 'avoid', job.worker)
  unassign(job)
  enter_lane(job)
end

-- The one way into a final state.
local function finish(job, state, reason)
  set_state(job, state)
  call('HSET', job.key, 'finished', now, 'reason', reason or '')
  call('ZADD', key('finished'), now, job.id)
  for sha256 in pairs(cjson.decode(call('HGET', job.key, 'uploads'))) do
    call('HINCRBY', key('upload', job.tenant, sha256), 'users', -1)
    call('ZADD', key('uploads'), now, job.tenant .. ':' .. sha256)
  end
  if job.webhook then call('ZADD', key('webhooks'), now, job.tenant .. ':' .. job.id) end
  count('jobs|' .. state, 1)
  announce('end:' .. job.id)
end

local LONGEST_BACKOFF = 60000
local function run_again(job, counter, reason)
  local times = call('HINCRBY', job.key, counter, 1)
  local at = now + math.min(job.backoff * 2 ^ (times - 1), math.max(LONGEST_BACKOFF, tonumber(job.backoff)))
  set_state(job, 'queued')
  call('HSET', job.key, 'not_before', at, 'queued', at, 'reason', reason or '')
  call('ZADD', key('backoff'), at, job.id)
  announce('log:' .. job.id)
end

-- End the current attempt. `outcome` is a final state, or 'fault' where the fleet failed.
local function end_attempt(job, outcome, reason, exit_code)
  call('HSET', job.key, 'ended:' .. job.attempts, cjson.encode({
    attempt = tonumber(job.attempts), worker = job.worker, outcome = outcome, reason = reason,
    exit_code = exit_code,
  }))
  unassign(job)
  if outcome == 'fault' then
    count('faults', 1)
    call('HSET', job.key, 'avoid', job.worker)
    if job.cancel then return finish(job, 'cancelled', 'cancelled on request') end
    if tonumber(job.faults) < tonumber(job.max_faults) then return run_again(job, 'faults', reason) end
    return finish(job, 'errored', reason)
  end
  if outcome == 'failed' and exit_code and not job.cancel and tonumber(job.retried) < tonumber(job.retries) then
    return run_again(job, 'retried', reason or ('exit code ' .. exit_code))
  end
  finish(job, outcome, reason)
end

-- End a worker's lease, and with it all that the worker holds.
local function end_lease(name, reason)
  for _, id in ipairs(call('SMEMBERS', key('assigned', name))) do
    local job = load_job(id)
    if job.token then end_attempt(job, 'fault', reason) else take_back(job) end
  end
  call('HDEL', key('worker', name), 'lease')
  call('ZREM', key('leases'), name)
  call('ZADD', key('offline'), now, name)
end

local function takes_jobs(worker)
  return worker.lease and worker.consuming == '1' and not worker.draining
    and tonumber(worker.seen) + worker.lease_time > now and tonumber(worker.quarantined or 0) <= now
end
