-- The builds that may go, unless a job is pinned to them.
local unused = {}
for _, id in ipairs(call('ZRANGEBYSCORE', key('shared_builds_used'), '-inf', now - args.keep)) do
  local text = call('HGET', key('shared_builds'), id)
  local build = cjson.decode(text)
  if build.replaced or build.is_kit then unused[#unused + 1] = text end
end
return cjson.encode(unused)
