-- Move the head of a tenant's chain over events that are now in the object store, unless another server has.
local head = key('audit_head', args.tenant)
if tonumber(call('HGET', head, 'seq') or 0) ~= args.after then return end
-- First, since a Redis that is full runs only the scripts whose first write frees memory.
call('LTRIM', key('audit', args.tenant), args.count, -1)
call('HINCRBY', head, 'seq', args.count)
call('HSET', head, 'hash', args.hash)
add_bytes(args.tenant, 'audit_bytes', args.size)
