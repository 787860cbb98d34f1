-- Refund the keys that have expired. Returns true while there may be more.
local expired = call('ZRANGEBYSCORE', key('expiring'), '-inf', now - 1, 'LIMIT', 0, 500)
for _, name in ipairs(expired) do
  call('ZREM', key('expiring'), name)
  if call('EXISTS', name) == 0 then refund(name) end
end
return cjson.encode(#expired > 0)
