-- One step through a tenant's `uploads`, `batches` or cached `steps`, removing those unused since `before`.
-- Returns the next cursor, how many it removed, and the objects that are now garbage.
local garbage = {}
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
    if not name or not unused('shared_parts', name) then return false end
    delete_expiring(step)
    local part = load_part(name)
    if charge_of(part.key) ~= args.tenant or part.users ~= '0' then return true end
    call('ZREM', key('shared_parts'), name)
    garbage[#garbage + 1] = part.object
    return discard_part(part)
  end},
}

local index, pattern, remove = unpack(KINDS[args.kind])
local cursor, found = unpack(call('ZSCAN', index, args.cursor, 'MATCH', pattern, 'COUNT', 500))
local removed = 0
for i = 1, #found, 2 do
  if remove(found[i]) then removed = removed + 1 end
end
return cjson.encode({cursor = cursor, removed = removed, garbage = garbage})
