-- Make a batch, or let the one of that name go on under new limits. `recount` has the final states.
local id = args.name and call('HGET', key('batch_names', args.tenant), args.name) or args.id
local batch = key('batch', id)
local stop, unfinished = unpack(call('HMGET', batch, 'stop', 'unfinished'))
-- A job that is being cancelled may yet succeed, and must then not run again.
if stop and unfinished ~= '0' then return cjson.encode({id = id, stopping = tonumber(unfinished)}) end
if not unfinished then
  local refusal = small_record_refusal(args.tenant)
  if refusal then return cjson.encode(refusal) end
  local seq = call('INCR', key('seq'))
  call('HSET', batch, 'format', args.format, 'id', id, 'tenant', args.tenant, 'created', now,
    'unfinished', 0, 'inside', 0)
  call('ZADD', key('batches', args.tenant), seq, id)
  if args.name then call('HSET', key('batch_names', args.tenant), args.name, id) end
end
if unfinished and args.recount then  -- `recognised` counts each item again that is sent again
  for _, state in ipairs(args.recount) do
    local count = tonumber(call('HGET', batch, 'n:' .. state) or 0)
    if count ~= 0 then add_to_counts(id, state, 0 - count) end
  end
  call('HSET', batch, 'recounted', math.max(now, (tonumber(counted_mark(id)) or 0) + 1))
end
call('HDEL', batch, 'stop', 'reason', 'swept', 'errors', 'concurrency', 'max_errors')
for _, field in ipairs({'name', 'concurrency', 'max_errors'}) do
  if args[field] then call('HSET', batch, field, args[field]) end
end
if tonumber(unfinished or 0) == 0 then
  call('ZADD', key('idle_batches'), now, id)
  call('HSET', batch, 'began', now)
end
if call('EXISTS', key('parked', id)) == 1 then call('SADD', key('untended_batches'), id) end
call('HSET', batch, 'opened', now)
count_batch(id)
return cjson.encode({id = id})
