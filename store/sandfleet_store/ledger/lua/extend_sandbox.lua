-- Let a sandbox live for `lifetime` from now.
local job = load_job(args.id)
if job and not job.finished and not job.cancel then
  call('HSET', job.key, 'expires', now + args.lifetime)
  call('ZADD', key('deadlines'), now + args.lifetime, job.id)
end
return 'null'
