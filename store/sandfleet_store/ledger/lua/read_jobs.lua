-- Read jobs, leaving out the fields named in `without`. With `ended`, only those in a final state.
local skip, jobs = {}, {}
for _, field in ipairs(args.without) do skip[field] = true end
for _, id in ipairs(args.ids) do
  local name, fields = key('job', id), {}
  local tenant, finished = unpack(call('HMGET', name, 'tenant', 'finished'))
  if tenant and (not args.tenant or tenant == args.tenant) then
    if finished or not args.ended then
      for _, field in ipairs(call('HKEYS', name)) do
        if not skip[field] then fields[field] = call('HGET', name, field) end
      end
    end
    jobs[id] = fields
  end
end
return cjson.encode(jobs)
