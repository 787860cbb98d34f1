-- Put some of what is deferred under the backup `newest`, which may come from a ledger that still needed it.
-- Returns true while there may be more.
local names = call('ZRANGEBYSCORE', key('deferred'), '-inf', '(' .. args.newest, 'LIMIT', 0, 500)
for _, name in ipairs(names) do call('ZADD', key('deferred'), args.newest, name) end
return cjson.encode(#names > 0)
