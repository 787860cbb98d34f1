-- A paused sandbox is frozen, or on its way there, and only `resume` wakes it.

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
  call('HSET', job.key, 'paused', what)
  call('HDEL', job.key, 'keep_unused')
  set_expiry(job, math.min(now + keep, latest_end(job)))
  if job.worker then
    request_renewal(job.worker)
  elseif job.state == 'queued' and call('HGET', job.key, 'woken_from') == 'frozen'
      and call('HEXISTS', job.key, 'disk_only') == 0 then
    leave_lane(job)
    call('ZREM', key('backoff'), job.id)
    set_state(job, 'frozen')
    wake_scheduler()  -- room may have been held for it
  end
  audit(job.tenant, {event = 'sandbox.paused', subject = job.id, actor = actor})
  announce('log:' .. job.id)
end
