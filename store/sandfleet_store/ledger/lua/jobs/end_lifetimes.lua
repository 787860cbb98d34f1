-- Destroy the sandboxes whose lifetime is over, and cancel the tethered jobs whose client has gone.
for _, id in ipairs(due('deadlines', 1000)) do
  local job = load_job(id)
  local since, grace = unpack(call('HMGET', job.key, 'untethered', 'grace'))
  local ends = job.sandbox and 0 or deadline_after_outages(tonumber(since or 0), tonumber(grace))
  if ends > now then
    call('ZADD', key('deadlines'), ends, id)
  else
    call('ZREM', key('deadlines'), id)
    local keep, expires = unpack(call('HMGET', job.key, 'keep_unused', 'expires'))
    local most = keep and cjson.decode(call('HGET', key('tenant', job.tenant), 'policy') or '{}').lifetime
    local capped = type(most) == 'number' and expires - call('HGET', job.key, 'created') >= math.floor(most * 1000)
    local reason = keep and not capped and 'it was not used for too long' or 'its lifetime ended'
    cancel_job(job, job.sandbox and reason or 'the client that ran it has gone')
  end
end
