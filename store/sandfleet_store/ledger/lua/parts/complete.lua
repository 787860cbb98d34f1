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

-- For a list that was made again, without the packs that are damaged. Its snapshots and its step let go of it
-- meanwhile, so that they are refunded the old packs and charged the new.
local function replace_packs(list)
  local users, is_step = tonumber(list.users), tonumber(list.steps or 0) > 0
  local function hold(by)
    if is_step then keep_for_steps(load_part(list.name), (charge_of(name)), by) end
    if users == 0 then return end
    call('HSET', name, 'users', by > 0 and 0 or 1)
    use_part(load_part(list.name), list.payer, by)
  end
  hold(-1)
  for _, pack in ipairs(args.packs) do call('HINCRBY', key('part', pack), 'lists', 1) end
  release_packs(list)
  local packs, tenant, ledger, stored = cjson.encode(args.packs), charge_of(name)
  if tenant then set_charge(name, tenant, ledger + #packs - call('HSTRLEN', name, 'packs'), stored) end
  call('HSET', name, 'packs', packs, 'size', args.size)
  hold(1)
  call('HSET', name, 'users', users)
end

call('HSET', name, 'object', args.object)
call('ZREM', key('garbage'), args.object)
if old then
  call('HDEL', name, 'damaged')
  call('ZADD', key('garbage'), now, old.object)
  if args.packs then replace_packs(old) end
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
index_chunks(part)
touch_part(part)
return 'true'
