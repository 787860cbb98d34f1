-- The key `args.key` got an access token of the E2B front for a sandbox. Past a limit, the oldest such pair leaves.
local name = key('job', args.sandbox)
local tenant, finished, known = unpack(call('HMGET', name, 'tenant', 'finished', 'access_keys'))
if not tenant or finished then return end

local keys = {}
for id in string.gmatch(known or '', '%S+') do
  if id ~= args.key then table.insert(keys, id) end
end
table.insert(keys, args.key)
if #keys > args.most_keys then forget_access(tenant, args.sandbox .. ' ' .. table.remove(keys, 1)) end
call('HSET', name, 'access_keys', table.concat(keys, ' '))

local pair, own = args.sandbox .. ' ' .. args.key, key('access', tenant)
call('ZADD', key('access'), now, pair)
call('ZADD', own, now, pair)
for _, oldest in ipairs(call('ZRANGE', own, 0, -args.most - 1)) do forget_access(tenant, oldest) end
