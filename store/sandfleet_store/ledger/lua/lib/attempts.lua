-- The changes of a job's state that scripts have in common.

-- All of a job but its bulky fields, or nil.
local JOB_FIELDS = {
  'id', 'tenant', 'state', 'seq', 'lane', 'cpus', 'memory', 'disk', 'attempts', 'retries', 'retried',
  'max_faults', 'faults', 'backoff', 'worker', 'lease', 'token', 'deliveries', 'cancel', 'webhook',
  'queued', 'finished', 'sandbox', 'live', 'source', 'pending', 'resume', 'roomless', 'parent', 'keep',
  'batch', 'item', 'let_in',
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

local function kind(job) return job.sandbox and 'sandbox' or 'job' end

-- In the script that makes a change, so that the trail misses none. `more` is JSON text with further fields.
local function audit(tenant, event)
  event.time = now
  call('RPUSH', key('audit', tenant), cjson.encode(event))
end

local function announce(topic) call('PUBLISH', key('events'), topic) end

local function nudge(worker) call('PUBLISH', key('nudges', worker), 'renew') end

-- Wakes one scheduler, however many servers there are.
local function wake()
  if call('LLEN', key('wake')) == 0 then call('RPUSH', key('wake'), 1) end
end

-- Tells schedulers to read a worker, tenant or lane again. All marks of one script share a stamp.
local KEPT_MARKS = 10000
local stamp, is_marked = nil, {}
local function mark(what, name)
  local text = what .. ':' .. name
  if is_marked[text] then return end
  stamp, is_marked[text] = stamp or call('INCR', key('stamp')), true
  call('ZADD', key('marks'), stamp, text)
end

local function count(name, by) call('HINCRBY', key('counts'), name, by) end

-- A job counts against its tenant's limit on lanes whatever it waits for, since it enters its lane unasked.
local WAITING = {held = true, queued = true, suspended = true}
local function count_lane(job)
  local lanes, counted = key('waiting_lanes', job.tenant), call('HGET', job.key, 'counted_lane')
  if WAITING[job.state] and not counted then
    call('HSET', job.key, 'counted_lane', job.lane)
    call('HINCRBY', lanes, job.lane, 1)
  elseif counted and not WAITING[job.state] then
    call('HDEL', job.key, 'counted_lane')
    if call('HINCRBY', lanes, counted, -1) <= 0 then call('HDEL', lanes, counted) end
  end
end

-- Unfinished work that takes no room on a worker counts as queued.
local QUEUED = {held = 1, queued = 1, suspended = 1, freezing = 1}
local function set_state(job, state)
  local change = (QUEUED[state] or 0) - (QUEUED[job.state] or 0)
  call('HINCRBY', key('tenant', job.tenant), 'queued', change)
  if job.batch then
    if job.state then call('HINCRBY', key('batch', job.batch), 'n:' .. job.state, -1) end
    call('HINCRBY', key('batch', job.batch), 'n:' .. state, 1)
  end
  call('HSET', job.key, 'state', state)
  job.state = state
  count_lane(job)
  count_job(job)
end

-- By priority, and then in the order of submission.
local function rank(job) return (100 - cjson.decode(job.lane)[1]) * 2 ^ 45 + job.seq end

local function batch_has_room(id)
  local cap, inside = unpack(call('HMGET', key('batch', id), 'concurrency', 'inside'))
  return not cap or tonumber(inside) < tonumber(cap)
end

-- A batch's cap is applied before the lanes, so placement never meets a job that may not start.
-- A job that was let in keeps its place until it ends.
local function passes_cap(job)
  if not job.batch or job.let_in then return true end
  if not batch_has_room(job.batch) then
    call('ZADD', key('parked', job.batch), rank(job), job.id)
    return false
  end
  call('HINCRBY', key('batch', job.batch), 'inside', 1)
  call('HSET', job.key, 'let_in', 1)
  job.let_in = 1
  return true
end

-- A lane is the queue of the jobs that placement cannot tell apart, in the order of their submission.
local function enter_lane(job)
  if job.state == 'held' or not passes_cap(job) then return end
  call('ZADD', key('lane', job.lane), job.seq, job.id)
  mark('lane', job.lane)
  call('SADD', key('lanes'), job.lane)
  wake()
end

-- Or the jobs that `assign` has blocked, since their tenant's store is full.
local function leave_lane(job)
  if call('ZREM', key('lane', job.lane), job.id) == 0 then
    if call('ZREM', key('blocked', job.tenant), job.id) == 1 then call('HDEL', job.key, 'blocked') end
    return
  end
  mark('lane', job.lane)
  if call('EXISTS', key('lane', job.lane)) == 0 then call('SREM', key('lanes'), job.lane) end
end

local function release(id)
  if call('HINCRBY', key('snapshot', id), 'holds', -1) == 0 then
    call('ZADD', key('snapshot_expiry'), call('HGET', key('snapshot', id), 'expires'), id)
  end
end

-- The versions of its tenant's templates that a job holds, as ids by NAME@VERSION.
local function versions_of(job) return cjson.decode(call('HGET', job.key, 'versions') or '{}') end

-- A job holds a snapshot through a field: `source` is what it starts from, `resume` its suspension, and
-- `pending` one that its worker has just stored. A held snapshot outlives its expiry.
local function let_go(job, field)
  if not job[field] then return end
  release(job[field])
  call('HDEL', job.key, field)
  job[field] = nil
end

local function hold(job, field, id)
  call('HINCRBY', key('snapshot', id), 'holds', 1)
  count_snapshot(id)
  let_go(job, field)
  call('HSET', job.key, field, id)
  job[field] = id
end

local function keep_snapshot(id, time)
  local expires = math.max(now + time, tonumber(call('HGET', key('snapshot', id), 'expires')))
  call('HSET', key('snapshot', id), 'expires', expires)
  call('HDEL', key('snapshot', id), 'hidden')
  call('ZADD', key('snapshot_expiry'), expires, id)
  count_snapshot(id)
end

-- Give a job that is in no lane the lane of the workers which can resume its snapshot.
local function choose_lane(job)
  local lane, snapshot = cjson.decode(job.lane), job.resume or job.source
  local boots = not snapshot or (not job.resume and call('HEXISTS', job.key, 'disk_only') == 1)
  lane[7] = boots and '' or call('HGET', key('snapshot', snapshot), 'compat')
  job.lane = cjson.encode(lane)
  call('HSET', job.key, 'lane', job.lane, 'prefer', snapshot and call('HGET', key('snapshot', snapshot), 'worker') or '')
end

-- A suspension is not a new attempt.
local function next_attempt(job) return job.attempts + (job.resume and 0 or 1) end

-- The token in an attempt's object keys is that of its first claim, also after a suspension.
local function log_token(job) return string.match(call('HGET', job.key, 'log:' .. job.attempts), '%S+') end

local function charge(job, sign)
  mark('worker', job.worker)
  mark('tenant', job.tenant)
  for _, resource in ipairs(RESOURCES) do
    call('HINCRBY', key('worker', job.worker), 'used_' .. resource, sign * job[resource])
    call('HINCRBY', key('tenant', job.tenant), 'used_' .. resource, sign * job[resource])
  end
end

-- Take a job off its worker, and give the room back.
local function unassign(job)
  if not job.roomless then charge(job, -1) end
  let_go(job, 'pending')
  call('ZREM', key('preemptible'), job.id)
  call('SREM', key('assigned', job.worker), job.id)
  call('ZREM', key('unclaimed'), job.id)
  call('HDEL', job.key, 'worker', 'lease', 'token', 'deliveries', 'roomless', 'preempt', 'live')
  wake()
end

-- Return a job that its worker never claimed. That costs it no attempt.
local function take_back(job)
  call('HSET', job.key, 'avoid', job.worker)
  unassign(job)
  enter_lane(job)
end

local function leave_parking(job) call('ZREM', key('parked', job.batch), job.id) end

-- Let the next parked job of a batch into its lane. Returns whether there was one, and room for it.
local function unpark(id)
  local next_job = batch_has_room(id) and call('ZRANGE', key('parked', id), 0, 0)[1]
  if not next_job then return false end
  local job = load_job(next_job)
  leave_parking(job)
  enter_lane(job)
  return true
end

-- A batch may hold too many jobs for one script, so `tend_batches` cancels them.
local function stop_batch(id, state, reason)
  if call('HSETNX', key('batch', id), 'stop', state) == 0 then return false end
  call('HSET', key('batch', id), 'reason', reason, 'swept', 0)
  call('SADD', key('untended_batches'), id)
  return true
end

local function leave_batch(job)
  local batch = key('batch', job.batch)
  local stop, max_errors = unpack(call('HMGET', batch, 'stop', 'max_errors'))
  if job.item then  -- with the time 0 it runs again when it is next added
    local again = job.state == 'errored' or (job.state == 'cancelled' and stop)
    call('HSET', key('items', job.batch), job.item, table.concat({job.id, job.state, again and 0 or now}, ' '))
  end
  if job.state == 'errored' and call('HINCRBY', batch, 'errors', 1) == tonumber(max_errors) then
    stop_batch(job.batch, 'stopped', max_errors .. ' of its jobs errored')
    stop = true
  end
  if call('HINCRBY', batch, 'unfinished', -1) == 0 then call('ZADD', key('idle_batches'), now, job.batch) end
  if not job.let_in then return leave_parking(job) end
  call('HINCRBY', batch, 'inside', -1)
  if not stop then unpark(job.batch) end
end

local function remove_batch(id)
  local tenant, name = unpack(call('HMGET', key('batch', id), 'tenant', 'name'))
  if name then call('HDEL', key('batch_names', tenant), name) end
  call('DECRBY', key('batch_items'), call('HLEN', key('items', id)))
  call('UNLINK', key('batch', id), key('items', id), key('members', id))
  refund(key('batch', id))
  call('ZREM', key('batches', tenant), id)
  call('ZREM', key('idle_batches'), id)
  call('SREM', key('untended_batches'), id)
end

-- Take an ended job out of Redis.
local function drop_job(job)
  call('ZREM', key('finished'), job.id)  -- first, since a full Redis runs a script only if its first write frees memory
  count_lane(job)  -- a worker of an earlier release may have ended it
  for attempt = 1, job.sandbox and 0 or tonumber(job.attempts) do call('DEL', key('tail', job.id, attempt)) end
  call('DEL', job.key)
  refund(job.key)
  call('ZREM', key(job.sandbox and 'sandboxes' or 'jobs', job.tenant), job.id)
  if job.batch and call('ZREM', key('members', job.batch), job.id) == 1 then
    -- Without a name it cannot be continued, so it leaves with its last job.
    local named = call('HEXISTS', key('batch', job.batch), 'name') == 1
    if not named and call('EXISTS', key('members', job.batch)) == 0 then remove_batch(job.batch) end
  end
end

-- What the jobs that start from an ended one need to know of it.
local function ending_of(id)
  local state, snapshot, after = unpack(call('HMGET', key('job', id), 'state', 'snapshot', 'after'))
  if not state then return nil end
  after = after or cjson.decode(call('HGET', key('job', id), 'spec')).after  -- as 0.1.0 stored it
  return {state = state, snapshot = snapshot or nil, after = after}
end

-- The one way into a final state.
local function finish(job, state, reason)
  set_state(job, state)
  call('HSET', job.key, 'finished', now, 'reason', reason or '')
  count_job(job)
  call('ZADD', key('finished'), now, job.id)
  for sha256 in pairs(cjson.decode(call('HGET', job.key, 'uploads'))) do
    call('HINCRBY', key('upload', job.tenant, sha256), 'users', -1)
    call('ZADD', key('uploads'), now, job.tenant .. ':' .. sha256)
  end
  if job.webhook then call('ZADD', key('webhooks'), now, job.tenant .. ':' .. job.id) end
  for _, id in pairs(versions_of(job)) do release(id) end
  let_go(job, 'source')
  let_go(job, 'resume')
  call('ZREM', key('deadlines'), job.id)
  if job.parent then call('SREM', key('dependants', job.parent), job.id) end
  if call('EXISTS', key('dependants', job.id)) == 1 then
    call('HSET', key('ended_parents'), job.id, cjson.encode(ending_of(job.id)))
  end
  if job.batch then leave_batch(job) end
  if not job.sandbox then count('jobs|' .. state, 1) end
  audit(job.tenant, {event = kind(job) .. '.ended', subject = job.id, state = state})
  announce('end:' .. job.id)
end

-- End a job that is not running. A running one is marked, and its worker ends it with its logs.
local function cancel(job, reason)
  if job.token then
    call('HSET', job.key, 'cancel', reason)
    return nudge(job.worker)
  end
  if job.worker then unassign(job) end
  leave_lane(job)
  call('ZREM', key('backoff'), job.id)
  finish(job, 'cancelled', reason)
  wake()  -- room may have been held for it
end

-- Queue a job to start from a snapshot, or cancel it if that is gone.
local function start_from(job, snapshot)
  if call('EXISTS', key('snapshot', snapshot)) == 0 then
    return finish(job, 'cancelled', 'snapshot ' .. snapshot .. ', which it starts from, is gone')
  end
  hold(job, 'source', snapshot)
  call('HDEL', job.key, 'parent')
  call('HSET', job.key, 'queued', now, 'origin', snapshot)
  choose_lane(job)
  enter_lane(job)
end

-- Queue a job whose parent has ended, or cancel it. A sandbox is for looking, so any ending will do.
local function follow_parent(job, ending)
  local when = job.sandbox and 'always' or call('HGET', job.key, 'when')
    or (ending.after == 'freeze-on-failure' and 'failure' or 'success')
  local parent = 'job ' .. job.parent .. ', which it starts from, '
  if not ending.snapshot then
    finish(job, 'cancelled', parent .. 'ended with nothing frozen')
  elseif ending.state and when ~= 'always' and (when == 'success') ~= (ending.state == 'succeeded') then
    finish(job, 'cancelled', parent .. string.gsub(ending.state, '_', ' ') .. ', and `when` is ' .. when
      .. '; `when: always` starts it either way')
  else
    start_from(job, ending.snapshot)
  end
end

local LONGEST_BACKOFF = 60000
local function run_again(job, counter, reason)
  local times = call('HINCRBY', job.key, counter, 1)
  local at = now + math.min(job.backoff * 2 ^ (times - 1), math.max(LONGEST_BACKOFF, tonumber(job.backoff)))
  set_state(job, 'queued')
  choose_lane(job)
  call('HSET', job.key, 'not_before', at, 'queued', at, 'reason', reason or '')
  call('ZADD', key('backoff'), at, job.id)
  announce('log:' .. job.id)
end

-- A sandbox has left its worker without freezing. One that never came to life has lost nothing.
local function end_sandbox_run(job, outcome, reason)
  unassign(job)
  if outcome == 'fault' then count('faults', 1) end
  if job.cancel then
    if job.live and outcome == 'fault' then call('HSET', job.key, 'awaited', now) end  -- its disk may yet turn up
    return finish(job, 'cancelled', job.cancel)
  end
  if not job.live and outcome == 'fault' and tonumber(job.faults) < tonumber(job.max_faults) then
    call('HSET', job.key, 'avoid', job.worker)
    return run_again(job, 'faults', reason)
  end
  local listed = job.source and call('HEXISTS', key('snapshot', job.source), 'hidden') == 0
  local was_rescued = listed and call('HEXISTS', key('snapshot', job.source), 'disk_only') == 1
  -- Not past `max_stored`, or each freeze and crash in a loop would leave one more.
  if job.live and listed and not (was_rescued or store_is_full(job.tenant)) then
    keep_snapshot(job.source, job.keep)
  end
  if job.live then call('HSET', job.key, 'awaited', now, 'lost_cause', reason or '') end  -- see rescue_sandbox
  set_state(job, not job.live and call('HGET', job.key, 'woken_from') or 'lost')
  call('HSET', job.key, 'reason', reason or '')
  announce('log:' .. job.id)
end

local function note_ending(job, worker, outcome, reason, exit_code)
  call('HSET', job.key, 'ended:' .. job.attempts, cjson.encode({
    attempt = tonumber(job.attempts), worker = worker, outcome = outcome, reason = reason, exit_code = exit_code,
  }))
end

local function after_fault(job, reason)
  count('faults', 1)
  if job.cancel then return finish(job, 'cancelled', 'cancelled on request') end
  if tonumber(job.faults) < tonumber(job.max_faults) then return run_again(job, 'faults', reason) end
  finish(job, 'errored', reason)
end

-- A suspended job whose VM never ran on has lost nothing, so its attempt goes on at the next try.
local RESUME_TRIES = 5
local function suspend_again(job, reason)
  local log, tail = 'log:' .. job.attempts, key('tail', job.id, job.attempts)
  local token, stored = string.match(call('HGET', job.key, log), '(%S+) (%S+)')
  -- The tail is the last stored segment, which the worker had opened again.
  call('HSET', job.key, log, token .. ' ' .. (stored + call('STRLEN', tail)), 'avoid', job.worker)
  call('DEL', tail)
  unassign(job)
  count('faults', 1)
  run_again(job, 'failed_resumes', reason)
  set_state(job, 'suspended')
end

-- End the current attempt. `outcome` is a final state, or 'fault' where the fleet failed.
local function end_attempt(job, outcome, reason, exit_code)
  if outcome == 'fault' and job.resume and not (job.live or job.cancel)
      and (call('HGET', job.key, 'failed_resumes') or 0) + 1 < RESUME_TRIES then
    return suspend_again(job, reason)
  end
  audit(job.tenant, {event = 'attempt.ended', subject = job.id, attempt = tonumber(job.attempts),
                     outcome = outcome, exit_code = exit_code})
  if job.sandbox then return end_sandbox_run(job, outcome, reason) end
  let_go(job, 'resume')  -- a suspension resumes only once
  call('HDEL', job.key, 'failed_resumes')
  if job.pending and outcome ~= 'fault' and outcome ~= 'cancelled' then
    keep_snapshot(job.pending, job.keep)
    call('HSET', job.key, 'snapshot', job.pending)
  end
  note_ending(job, job.worker, outcome, reason, exit_code)
  unassign(job)
  if outcome == 'fault' then
    call('HSET', job.key, 'avoid', job.worker)
    return after_fault(job, reason)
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
  mark('worker', name)
  call('ZREM', key('leases'), name)
  call('ZADD', key('offline'), now, name)
end

-- For a lease or a tether of length `period` that was last renewed at `since` and is due. Nobody can renew while Redis
-- is away, and `expire` cannot tell that from a stall of all servers. So the first gap in its pulse gives a whole period
-- again, and a later one only stops the clock, or servers that stall now and then would never end anything.
local function spared_until(since, period)
  local ends = since + period
  local gaps = call('ZRANGEBYSCORE', key('gaps'), string.format('(%d', since), '+inf', 'WITHSCORES')
  for i = 1, #gaps, 2 do
    local began, ended = tonumber(gaps[i]), tonumber(gaps[i + 1])
    if i == 1 then
      ends = ended + period
    elseif began < ends then  -- a little of it counts, so that time passes even if each pulse follows a gap
      ends = ends + math.max(ended - began - math.min(period / 20, 1000), 0)
    end
  end
  return math.min(ends, (call('HGET', key('pulse'), 'back') or 0) + period)
end

local function takes_jobs(worker)
  return worker.lease and worker.consuming == '1' and not worker.draining
    and tonumber(worker.seen) + worker.lease_time > now and tonumber(worker.quarantined or 0) <= now
end
