-- Return the webhooks that are due. Each comes due again unless a worker settles it first.
if call('ZCARD', key('leases')) == 0 then return '{}' end
local taken = due('webhooks', 200)
for _, webhook in ipairs(taken) do call('ZADD', key('webhooks'), now + args.settle_within, webhook) end
return cjson.encode(taken)
