-- Remove ended jobs whose records are in the object store. Each has `sizes[id]` bytes there, which count under `list`.
for _, id in ipairs(args.ids) do
  local job = load_job(id)
  if job and job.finished then
    drop_job(job)
    if args.list then add_to_archive(job.tenant, args.list, args.last, args.sizes[id]) end
  else
    local prefix = call('GET', key('removed', id))  -- by its tenant, perhaps just before its record was written
    if prefix then call('ZADD', key('garbage'), now, prefix) end
  end
end
