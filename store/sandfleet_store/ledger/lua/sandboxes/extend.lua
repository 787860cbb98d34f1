-- Let a sandbox live for `lifetime` from now. With `keep_unused`, each use moves that end on, and otherwise none.
-- With `unpause`, which names who asks, this is for a paused one, and ends its pause. Returns whether it applied.
local job = load_job(args.id)
if not job or job.finished or job.cancel or (job.paused == nil) ~= (args.unpause == nil) then return 'false' end
set_expiry(job, now + args.lifetime)
if args.keep_unused then
  call('HSET', job.key, 'keep_unused', args.keep_unused)
else
  call('HDEL', job.key, 'keep_unused')
end
if args.unpause then
  call('HDEL', job.key, 'paused')
  call('HSET', job.key, 'resuming', 1)
  if job.paused == 'disk' and not job.live then call('HSET', job.key, 'boots', 1) end  -- whoever wakes it
  audit(job.tenant, {event = 'sandbox.unpaused', subject = job.id, actor = args.unpause})
elseif job.live then
  call('HDEL', job.key, 'resuming')
end
return 'true'
