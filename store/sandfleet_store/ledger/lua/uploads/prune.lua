-- One step through a tenant's `uploads`, `batches`, cached `steps` or their `layers`, removing those unused since
-- `before`. Returns the next cursor, or false to be given the same one again; how many it removed; and the objects
-- that are now garbage.
local MOST_WORK = 5000
local garbage, work = {}, 0
local function unused(index, member) return tonumber(call('ZSCORE', key(index), member) or now + 1) <= args.before end

local KINDS = {
  uploads = {key('uploads'), args.tenant .. ':*', function(upload)
    if not unused('uploads', upload) or call('HGET', key('upload', upload), 'users') ~= '0' then return false end
    call('ZREM', key('uploads'), upload)
    garbage[#garbage + 1] = call('HGET', key('upload', upload), 'object')
    discard(key('upload', upload), garbage[#garbage])
    return true
  end},
  batches = {key('batches', args.tenant), '*', function(id)
    if not unused('idle_batches', id) then return false end
    remove_batch(id)
    return true
  end},
  steps = {key('expiring'), key('step', args.tenant, '*'), function(step)
    local name = layer_of(step)
    if not name or tonumber(call('ZSCORE', key('shared_parts'), name) or 0) > args.before then return false end
    delete_expiring(step)
    return true
  end},
  -- A layer outlives its step if builds have gone on using it. Its packs are left to the collector.
  layers = {key('shared_parts'), '*', function(name)
    if charge_of(key('part', name)) ~= args.tenant or not unused('shared_parts', name) then return false end
    local part = load_part(name)
    if part.users == '0' then
      garbage[#garbage + 1] = part.object
      work = work + discard_part(part)
    elseif not part.shared then  -- it goes with the snapshots that list it
      work = work + keep_for_steps(part, args.tenant, -1)
      call('HDEL', part.key, 'cached')
    end
    return call('ZREM', key('shared_parts'), name)
  end},
}

local index, pattern, remove = unpack(KINDS[args.kind])
local cursor, found = unpack(call('ZSCAN', index, args.cursor, 'MATCH', pattern, 'COUNT', 500))
local removed = 0
for i = 1, #found, 2 do
  if remove(found[i]) then removed = removed + 1 end
  if work > MOST_WORK then
    cursor = false
    break
  end
end
return cjson.encode({cursor = cursor, removed = removed, garbage = garbage})
