-- Start an attempt. Only the first claim of an assignment wins; the same token may ask again, since its
-- reply can be lost.
local job = load_job(args.id)
if not job or job.lease ~= args.lease then return 'null' end
if job.token ~= args.token then
  if job.token or job.attempts + 1 ~= args.attempt then return 'null' end
  set_state(job, 'running')
  call('ZREM', key('unclaimed'), job.id)
  call('HDEL', job.key, 'result', 'reason', 'avoid')
  call('HSET', job.key, 'token', args.token, 'attempts', args.attempt, 'started', now,
    'log:' .. args.attempt, args.token .. ' 0')
  announce('log:' .. job.id)
else
  call('HSET', job.key, 'token', args.token)  -- a write, so that a WAIT behind it covers the first claim
end
local spec, summary, uploads, started = unpack(call('HMGET', job.key, 'spec', 'summary', 'uploads', 'started'))
return cjson.encode({
  tenant = job.tenant, spec = spec, summary = summary, uploads = uploads, waited = started - job.queued,
})
