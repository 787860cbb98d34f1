-- Destroy or pause the sandboxes whose lifetime is over, and cancel the tethered jobs whose client has gone.
local function end_lifetime(job)
  local keep, expires, on_expiry = unpack(call('HMGET', job.key, 'keep_unused', 'expires', 'on_expiry'))
  if tonumber(expires) >= latest_end(job) then return cancel_job(job, 'its lifetime ended') end
  if job.paused then return cancel_job(job, 'it was paused for too long') end
  if keep then return cancel_job(job, 'it was not used for too long') end
  if not job.cancel and call('HEXISTS', job.key, 'resuming') == 1 then return pause_sandbox(job, 'memory', args.keep_paused) end
  if not on_expiry or job.cancel or job.state == 'held' or call('HEXISTS', job.key, 'last_run') == 0 and not job.source then
    return cancel_job(job, 'its lifetime ended')
  end
  pause_sandbox(job, on_expiry == 'pause' and 'memory' or 'disk', args.keep_paused)
end

for _, id in ipairs(due('deadlines', 1000)) do
  local job = load_job(id)
  local since, grace = unpack(call('HMGET', job.key, 'untethered', 'grace'))
  local ends = job.sandbox and 0 or deadline_after_outages(tonumber(since or 0), tonumber(grace))
  if ends > now then
    call('ZADD', key('deadlines'), ends, id)
  else
    call('ZREM', key('deadlines'), id)
    if job.sandbox then end_lifetime(job) else cancel_job(job, 'the client that ran it has gone') end
  end
end
