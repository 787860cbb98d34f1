-- Evict a tenant's caches that have not been used for `keep`, or else one while its store is nearly full.
-- Returns whether it evicted any.
local caches = key('caches', args.tenant)
local names = call('ZRANGEBYSCORE', caches, '-inf', now - args.keep, 'LIMIT', 0, 100)
local function is_crowded()
  local limit = cjson.decode(call('HGET', key('tenant', args.tenant), 'rules')).max_snapshot_size
  local used = tonumber(call('HGET', key('tenant', args.tenant), 'snapshot_bytes') or 0)
  return stored_by(args.tenant) > 0.9 * quota_of(args.tenant, 'max_stored') or (type(limit) == 'number' and used > 0.9 * limit * MIB)
end
if #names == 0 and is_crowded() then names = call('ZRANGE', caches, 0, 0) end
for _, name in ipairs(names) do evict_cache(args.tenant, name) end
return cjson.encode(#names > 0)
