-- Note the request that holds a job, or with `grace` that it has let go. Only the latest one starts the countdown.
local job = load_job(args.id)
if not job or job.finished or job.sandbox then return 'false' end
if not args.grace then
  call('HSET', job.key, 'holder', args.holder)
  call('ZREM', key('deadlines'), job.id)
elseif call('HGET', job.key, 'holder') == args.holder then
  call('HSET', job.key, 'grace', args.grace, 'untethered', now)
  call('ZADD', key('deadlines'), now + args.grace, job.id)
end
return 'true'
