-- Point a part at `object`, its copy under a newer key, unless it has left the object `old` meanwhile.
-- Returns the one of the two that is now garbage.
local name = key('part', args.sha256)
if call('HGET', name, 'object') == args.old then
  call('HSET', name, 'object', args.object)
  call('ZREM', key('garbage'), args.object)
end
local unused = call('HGET', name, 'object') == args.object and args.old or args.object
call('ZADD', key('garbage'), now, unused)
return cjson.encode(unused)
