-- The records of stored parts and packs. `users` counts the snapshots that list a part, and for a pack the
-- parts with users that need it. Whatever has users counts against its tenant. A pack's `lists` counts all the
-- parts that need it. A record with neither is collected some time after its last use.
-- `steps` is 1 for the layer of a cached step, and for a pack counts the layers that need it.
local CHUNK_NAME = 20  -- characters
local CHUNK_BYTES = 150  -- of Redis, for a chunk's entry in the index and in its pack's record

local PART_FIELDS = {'object', 'size', 'users', 'lists', 'steps', 'shared', 'cached', 'payer', 'damaged'}
local function load_part(name)
  local values, part = call('HMGET', key('part', name), unpack(PART_FIELDS)), {name = name, key = key('part', name)}
  for i, field in ipairs(PART_FIELDS) do part[field] = values[i] or nil end
  return part.object and part or nil
end

local function packs_of(part) return cjson.decode(call('HGET', part.key, 'packs') or '[]') end

local function touch_part(part)
  local stays_long = not part.lists and (part.shared or part.cached)
  call('ZADD', key(stays_long and 'shared_parts' or 'parts'), now, part.name)
end

-- What only cached steps keep is in `stored_bytes`. While a snapshot needs it too, it is in `snapshot_bytes` alone.
local function charge_for_steps(part, tenant)
  local payer, ledger = charge_of(part.key)
  local counts = tonumber(part.steps) > 0 and (tonumber(part.users) == 0 or part.shared)
  set_charge(part.key, payer or tenant, math.max(ledger, INDEX_BYTES), counts and tonumber(part.size) or 0)
end

-- Make it a step's layer with 1, or no longer with -1. Returns how many records that took.
local function keep_for_steps(layer, tenant, by)
  if (tonumber(layer.steps or 0) > 0) == (by > 0) then return 0 end
  local records = {layer}
  for _, name in ipairs(packs_of(layer)) do
    local pack = load_part(name)
    if not pack.shared then records[#records + 1] = pack end
  end
  for _, each in ipairs(records) do
    each.steps = call('HINCRBY', each.key, 'steps', by)
    charge_for_steps(each, tenant)
  end
  return #records
end

-- A cached step of a build, with its layer.
local function count_step(tenant, name)
  count_expiring(tenant, name)
  local layer = load_part(layer_of(name))
  if layer then keep_for_steps(layer, tenant, 1) end
end

-- Add 1 or -1 to its users, and return how many records that took.
local function use_part(part, tenant, by)
  local users, work = call('HINCRBY', part.key, 'users', by), 1
  if users == 0 and not part.lists then touch_part(part) end
  if users ~= math.max(by, 0) or part.shared then return work end
  if by > 0 then call('HSET', part.key, 'payer', tenant) end
  add_bytes(by > 0 and tenant or part.payer, 'snapshot_bytes', by * part.size)
  part.users = users
  if part.steps then charge_for_steps(part, tenant) end
  for _, name in ipairs(packs_of(part)) do work = work + use_part(load_part(name), tenant, by) end
  return work
end

local function each_chunk(pack, visit)
  local names = call('HGET', pack.key, 'chunks') or ''
  local slots = math.floor(#names / CHUNK_NAME)
  for slot = 0, slots - 1 do
    local name = string.sub(names, slot * CHUNK_NAME + 1, (slot + 1) * CHUNK_NAME)
    visit(name, string.format('%s %d %d', pack.name, slot, slots))
  end
  return slots
end

-- The index has one place for a chunk, though several packs may hold it.
local function index_chunks(pack)
  each_chunk(pack, function(chunk, place) call('HSETNX', key('chunks'), chunk, place) end)
end

local function unindex(pack)
  return each_chunk(pack, function(chunk, place)
    if call('HGET', key('chunks'), chunk) == place then call('HDEL', key('chunks'), chunk) end
  end)
end

local function release_packs(part)
  local packs = packs_of(part)
  for _, name in ipairs(packs) do
    if call('HINCRBY', key('part', name), 'lists', -1) == 0 then call('ZADD', key('parts'), 'NX', 0, name) end
  end
  return #packs
end

-- Returns how many records that took.
local function discard_part(part)
  local charged = keep_for_steps(part, (charge_of(part.key)), -1)
  local packs, chunks = release_packs(part), unindex(part)
  discard(part.key, part.object)
  return 1 + charged + packs + chunks
end
