-- For each of these parts or packs: its size, its users, whether it stays without any, and its packs as JSON.
-- False for one that is gone. It stops early after long lists of packs.
local MOST_BYTES = 262144
local found, bytes = {}, 0
for i, name in ipairs(args.names) do
  local size, users, shared, steps, packs = unpack(call('HMGET', key('part', name), 'size', 'users', 'shared', 'steps', 'packs'))
  found[i] = size and {size, users, shared ~= false or tonumber(steps or 0) > 0, packs}
  bytes = bytes + #(packs or '')
  if bytes > MOST_BYTES then break end
end
return cjson.encode(found)
