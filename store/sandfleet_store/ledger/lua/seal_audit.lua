-- Move the head of a tenant's chain over events that are now in the object store, unless another server has.
local head = key('audit_head', args.tenant)
if tonumber(call('HGET', head, 'seq') or 0) ~= args.after then return 'false' end
call('HINCRBY', head, 'seq', args.count)
call('HSET', head, 'hash', args.hash)
call('LTRIM', key('audit', args.tenant), args.count, -1)
return 'true'
