-- Approve or reject a held job or sandbox. Returns the verdict that stands.
local job = load_job(args.id)
if not job then return end
if job.state == 'held' then
  call('HSET', job.key, 'verdict', args.verdict)
  audit(job.tenant, {event = kind_of(job) .. '.' .. args.verdict, subject = job.id, actor = args.actor, note = args.note})
  if args.verdict == 'rejected' then
    cancel_job(job, args.reason)
  else
    if job.grader and call('EXISTS', key('job', job.grader)) == 1 then call('HSET', key('job', job.grader), 'verdict', args.verdict) end
    set_state(job, 'queued')
    call('HSET', job.key, 'queued', now)
    admit(job)
    announce('log:' .. job.id)
  end
end
return cjson.encode(call('HGET', job.key, 'verdict'))
