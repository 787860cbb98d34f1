-- Read jobs, leaving out the fields named in `without`. With `ended`, only those in a final state, and only
-- until they have passed MOST_ENDED bytes. The others are empty.
local MOST_ENDED = 2 * 2 ^ 20  -- the server's PAGE_BYTES
local skip, jobs, size = {}, {}, 0
for _, field in ipairs(args.without) do skip[field] = true end
for _, id in ipairs(args.ids) do
  local name, fields = key('job', id), {}
  local tenant, finished = unpack(call('HMGET', name, 'tenant', 'finished'))
  if tenant and (not args.tenant or tenant == args.tenant) and not jobs[id] then
    if not args.ended or (finished and size < MOST_ENDED) then
      for _, field in ipairs(call('HKEYS', name)) do
        if not skip[field] then
          fields[field] = call('HGET', name, field)
          size = size + #fields[field]
        end
      end
    end
    jobs[id] = fields
  end
end
return cjson.encode(jobs)
