-- Return the object that holds a part of a snapshot, or null, and keep it long enough to be used. With
-- `object`, complete a new part first. As with uploads, each copy has an object of its own.
-- One encrypted with the key `generation` is refused once a rotation has retired that.
if args.generation and args.generation < tonumber(call('HGET', key('rotation'), 'generation') or 0) then
  args.object = nil
end
local name = key('part', args.sha256)
if args.object and call('HSETNX', name, 'object', args.object) == 1 then
  call('HSET', name, 'size', args.size, 'users', 0)
  if args.shared then call('HSET', name, 'shared', 1) end
  call('ZREM', key('garbage'), args.object)
end
local object, shared = unpack(call('HMGET', name, 'object', 'shared'))
if not object then return end
call('ZADD', key(shared and 'shared_parts' or 'parts'), now, args.sha256)
return cjson.encode(object)
