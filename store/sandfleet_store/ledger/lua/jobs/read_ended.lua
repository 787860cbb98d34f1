-- One step through the ended jobs and sandboxes in the ledger. Returns the next cursor, and when the tenant's ended.
local cursor, found = unpack(call('ZSCAN', key('finished'), args.cursor, 'COUNT', 1000))
local ended = {}
for i = 1, #found, 2 do
  if call('HGET', key('job', found[i]), 'tenant') == args.tenant then ended[found[i]] = tonumber(found[i + 1]) end
end
return cjson.encode({cursor = cursor, ended = ended})
