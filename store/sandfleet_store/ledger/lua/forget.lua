-- Remove finished jobs whose records are in the object store.
for _, id in ipairs(args.ids) do
  local job = load_job(id)
  if job and job.finished then
    for attempt = 1, job.sandbox and 0 or tonumber(job.attempts) do call('DEL', key('tail', id, attempt)) end
    call('DEL', job.key)
    call('ZREM', key('finished'), id)
    call('ZREM', key(job.sandbox and 'sandboxes' or 'jobs', job.tenant), id)
  end
end
return 'null'
