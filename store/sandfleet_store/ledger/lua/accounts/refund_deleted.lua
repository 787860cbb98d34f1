-- One step through the charges, refunding what an earlier release deleted. Returns the next cursor.
local cursor, found = unpack(call('HSCAN', key('charges'), args.cursor, 'COUNT', 500))
for i = 1, #found, 2 do
  local name = found[i]
  if call('EXISTS', name) == 0 and not call('ZSCORE', key('garbage'), name) then refund(name) end
end
return cjson.encode({cursor = cursor})
