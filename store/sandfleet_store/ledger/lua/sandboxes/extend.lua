-- Let a sandbox live for `lifetime` from now. With `keep_unused`, each use moves that end on, and otherwise none.
local job = load_job(args.id)
if job and not job.finished and not job.cancel then
  call('HSET', job.key, 'expires', now + args.lifetime)
  call('ZADD', key('deadlines'), now + args.lifetime, job.id)
  if args.keep_unused then
    call('HSET', job.key, 'keep_unused', args.keep_unused)
  else
    call('HDEL', job.key, 'keep_unused')
  end
end
