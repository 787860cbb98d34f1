-- Mark an upload as just used, and return its size, or null. With `object`, complete a new upload first.
-- Every upload has an object of its own, so collecting an old copy can never remove a new one.
local name = key('upload', args.tenant, args.sha256)
local old, damaged = unpack(call('HMGET', name, 'object', 'damaged'))
if damaged and not args.object then return end
if args.object and (not old or damaged and old ~= args.object) then
  if old then call('ZADD', key('garbage'), now, old) end
  call('HSET', name, 'object', args.object, 'size', args.size)
  call('HSETNX', name, 'users', 0)
  call('HDEL', name, 'damaged')
  call('ZREM', key('garbage'), args.object)
  refund(args.object)
  count_upload(args.tenant, name)
elseif args.object then
  call('ZADD', key('garbage'), 'XX', now, args.object)  -- a second copy
end
local size = call('HGET', name, 'size')
if not size then return end
call('ZADD', key('uploads'), now, args.tenant .. ':' .. args.sha256)
return size
