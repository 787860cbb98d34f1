-- Of these parts, the ones that are still needed, each with the tenant that pays for it, or '' if it is shared.
local kept = {}
for _, sha256 in ipairs(args.parts) do
  local users, shared, payer = unpack(call('HMGET', key('part', sha256), 'users', 'shared', 'payer'))
  if shared or (users and tonumber(users) > 0) then kept[sha256] = not shared and payer or '' end
end
return cjson.encode(kept)
