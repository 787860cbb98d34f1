-- Name a process of release 0.1.0 that has been at work in the last `within`. Its writes save nothing for a backup,
-- and it deletes what one refers to.
local last, own, old = unpack(call('HMGET', key('pulse'), 'last', 'own', 'old'))
if tonumber(last ~= own and last or old or 0) > now - args.within then return '"a server"' end
for _, name in ipairs(call('ZRANGE', key('leases'), 0, -1)) do
  local seen, templates = unpack(call('HMGET', key('worker', name), 'seen', 'templates'))
  if not templates and tonumber(seen) > now - args.within then return cjson.encode('worker ' .. name) end
end
