-- Remove a build, unless it has been used meanwhile. Its parts stay no longer than their own last use says.
if tonumber(call('ZSCORE', key('shared_builds_used'), args.id) or now + 1) > now - args.keep then return end
call('ZREM', key('shared_builds_used'), args.id)
local build = cjson.decode(call('HGET', key('shared_builds'), args.id))
call('HDEL', key('shared_builds'), args.id)
call('INCR', key('shared_builds_revision'))
for _, name in ipairs(build.parts) do
  local used = call('ZSCORE', key('shared_parts'), name)
  use_part(load_part(name), '', -1)
  call('ZADD', key('shared_parts'), used or 0, name)
end
