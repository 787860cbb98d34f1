-- Take or renew the lease to build and publish a key, and return its holder. With no `time`, give it up.
local lease = key('shared_build_lease', args.key)
local held = call('GET', lease)
if held and cjson.decode(held).token ~= args.holder.token then return held end
if args.time == 0 then
  call('DEL', lease)
else
  call('SET', lease, cjson.encode(args.holder), 'PX', args.time)
end
return cjson.encode(args.holder)
