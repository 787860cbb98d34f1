-- A paused sandbox is frozen, or on its way there, and only `resume` wakes it.
-- It is then `resuming` until somebody has seen it run, and meanwhile the end of its lifetime only pauses it again.

-- When its tenant's policy ends a sandbox, however it is used.
local function latest_end(job)
  local most = cjson.decode(call('HGET', key('tenant', job.tenant), 'policy') or '{}').lifetime
  return type(most) == 'number' and call('HGET', job.key, 'created') + math.floor(most * 1000) or math.huge
end

local function set_expiry(job, at)
  call('HSET', job.key, 'expires', at)
  call('ZADD', key('deadlines'), at, job.id)
end

-- `what` is 'memory' or 'disk'. It is kept for `keep`. A worker that has it freezes it on renewing its lease.
local function pause_sandbox(job, what, keep, actor)
  local boots, disk_only, reset_to, woken_from = unpack(call('HMGET', job.key, 'boots', 'disk_only', 'reset_to', 'woken_from'))
  call('HSET', job.key, 'paused', boots and 'disk' or what)  -- it has not run since an earlier pause of its disk
  call('HDEL', job.key, 'keep_unused', 'resuming')
  set_expiry(job, math.min(now + keep, latest_end(job)))
  if job.worker then
    request_renewal(job.worker)
  elseif job.state == 'queued' and woken_from == 'frozen' and not (disk_only and reset_to == job.source) then
    leave_lane(job)
    call('ZREM', key('backoff'), job.id)
    set_state(job, 'frozen')
    wake_scheduler()  -- room may have been held for it
  end
  audit(job.tenant, {event = 'sandbox.paused', subject = job.id, actor = actor})
  announce('log:' .. job.id)
end
