-- Destroy the sandboxes whose lifetime is over, and cancel the tethered jobs whose client has gone.
for _, id in ipairs(due('deadlines', 1000)) do
  local job = load_job(id)
  local since, grace = unpack(call('HMGET', job.key, 'untethered', 'grace'))
  local ends = job.sandbox and 0 or spared_until(tonumber(since or 0), tonumber(grace))
  if ends > now then
    call('ZADD', key('deadlines'), ends, id)
  else
    call('ZREM', key('deadlines'), id)
    cancel(job, job.sandbox and 'its lifetime ended' or 'the client that ran it has gone')
  end
end
return 'null'
