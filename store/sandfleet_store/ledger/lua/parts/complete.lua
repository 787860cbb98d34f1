-- Record a part or a pack whose object is written. As with uploads, each copy has an object of its own.
-- Returns false if this copy is of no use: another came first, a rotation has retired the key `generation`,
-- or one of its packs has been collected.
local old = load_part(args.name)
if old and (old.object == args.object or not old.damaged) then return cjson.encode(old.object == args.object) end
if args.generation and args.generation < tonumber(call('HGET', key('rotation'), 'generation') or 0) then
  return 'false'
end

local name = key('part', args.name)
for _, pack in ipairs(args.packs or {}) do
  if call('EXISTS', key('part', pack)) == 0 then return 'false' end
end

call('HSET', name, 'object', args.object)
call('ZREM', key('garbage'), args.object)
if old then
  call('HDEL', name, 'damaged')
  call('ZADD', key('garbage'), now, old.object)
  if old.shared and args.packs then  -- a list that was made again, without the packs that are damaged
    for _, pack in ipairs(args.packs) do call('HINCRBY', key('part', pack), 'lists', 1) end
    release_packs(old)
    call('HSET', name, 'packs', cjson.encode(args.packs))
  end
else
  call('HSET', name, 'size', args.size, 'users', 0)
  if args.tenant == '' then call('HSET', name, 'shared', 1) end
  if args.cached then call('HSET', name, 'cached', 1) end
  if #args.chunks > 0 then call('HSET', name, 'chunks', table.concat(args.chunks), 'lists', 0) end
  if args.packs then call('HSET', name, 'packs', cjson.encode(args.packs)) end
  for _, pack in ipairs(args.packs or {}) do call('HINCRBY', key('part', pack), 'lists', 1) end
  if args.tenant ~= '' and (args.packs or #args.chunks > 0) then
    set_charge(name, args.tenant, INDEX_BYTES + CHUNK_BYTES * #args.chunks + call('HSTRLEN', name, 'packs'), 0)
  end
end
local part = load_part(args.name)
each_chunk(part, function(chunk, place) call('HSETNX', key('chunks'), chunk, place) end)
touch_part(part)
return 'true'
