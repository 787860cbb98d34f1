-- Point a part at `object`, its copy under a newer key, unless it was collected or replaced meanwhile.
-- Returns those of the two objects that are now garbage.
local name, unused = key('part', args.name), {args.old}
if call('HGET', name, 'object') == args.old then
  call('HSET', name, 'object', args.object)
  call('ZREM', key('garbage'), args.object)
end
if call('HGET', name, 'object') ~= args.object then unused[2] = args.object end
for _, object in ipairs(unused) do call('ZADD', key('garbage'), now, object) end
return cjson.encode(unused)
