-- A job's state, and the queues in which it waits.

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

-- A sandbox has one place in the outbox of webhooks, and a list of changes behind it, so that they go out in order.
local MOST_CHANGES = 32
local function report_change(job, state)
  if not job.webhook or call('HGET', job.key, 'reported') == state then return end
  local webhook = job.tenant .. ':' .. job.id
  local changes = cjson.decode(call('HGET', key('webhook_changes'), webhook) or '[]')
  if #changes >= MOST_CHANGES then table.remove(changes, 2) end  -- the first may be under way
  changes[#changes + 1] = {number = call('HINCRBY', job.key, 'reports', 1), state = state, at = now}
  call('HSET', key('webhook_changes'), webhook, cjson.encode(changes))
  call('HSET', job.key, 'reported', state)
  if call('ZADD', key('webhooks'), 'NX', now, webhook) == 1 then call('HDEL', job.key, 'webhook_state') end
end
local REPORTED = {held = 'held', frozen = 'frozen', lost = 'lost', cancelled = 'destroyed'}  -- `running` once it is live

-- Unfinished work that takes no room on a worker counts as queued. A grader does not, as it is part of its job.
local QUEUED = {held = 1, queued = 1, suspended = 1, freezing = 1}
local function set_state(job, state)
  local change = (QUEUED[state] or 0) - (QUEUED[job.state] or 0)
  if not job.grades then call('HINCRBY', key('tenant', job.tenant), 'queued', change) end
  if job.batch then
    if job.state then call('HINCRBY', key('batch', job.batch), 'n:' .. job.state, -1) end
    call('HINCRBY', key('batch', job.batch), 'n:' .. state, 1)
  end
  call('HSET', job.key, 'state', state)
  job.state = state
  if job.sandbox then count_sandbox(job) end
  if job.sandbox and REPORTED[state] then report_change(job, REPORTED[state]) end
  count_lane(job)
  count_job(job)
end

-- By priority, and then in the order of submission.
local function queue_rank(job) return (100 - cjson.decode(job.lane)[1]) * 2 ^ 45 + job.seq end

local function batch_has_room(id)
  local cap, inside = unpack(call('HMGET', key('batch', id), 'concurrency', 'inside'))
  return not cap or tonumber(inside) < tonumber(cap)
end

-- A batch's cap is applied before the lanes, so placement never meets a job that may not start.
-- A job that was let in keeps its place until it ends.
local function passes_cap(job)
  if not job.batch or job.let_in then return true end
  if not batch_has_room(job.batch) then
    call('ZADD', key('parked', job.batch), queue_rank(job), job.id)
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
  wake_scheduler()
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

-- Give a job that is in no lane the lane of the workers which can resume its snapshot.
local function choose_lane(job)
  local lane, snapshot = cjson.decode(job.lane), job.resume or job.source
  local boots = not snapshot or (not job.resume and call('HEXISTS', job.key, 'disk_only') == 1)
  lane[7] = boots and '' or call('HGET', key('snapshot', snapshot), 'compat')
  job.lane = cjson.encode(lane)
  call('HSET', job.key, 'lane', job.lane, 'prefer', snapshot and call('HGET', key('snapshot', snapshot), 'worker') or '')
end
