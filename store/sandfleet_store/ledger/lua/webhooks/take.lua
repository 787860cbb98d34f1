-- Return the webhooks that are due. Each comes due again unless a worker settles it first.
-- At most `each` of a tenant's are with workers. The rest wait in a line of its own, so they delay no other's.
if call('ZCARD', key('leases')) == 0 then return '{}' end
local outbox, again, taken = key('webhooks'), now + args.settle_within, {}

local function take(tenant, webhook)
  call('ZADD', outbox, again, webhook)
  call('ZADD', key('webhooks_out', tenant), again, webhook)
  call('SADD', key('webhook_tenants'), tenant)
  taken[#taken + 1] = webhook
end

for _, tenant in ipairs(call('SMEMBERS', key('webhook_tenants'))) do
  local out, line = key('webhooks_out', tenant), key('webhooks_waiting', tenant)
  local sent = call('ZRANGE', out, 0, -1, 'WITHSCORES')
  for i = 1, #sent, 2 do  -- settling one removes it from the outbox, or gives it another time
    if call('ZSCORE', outbox, sent[i]) ~= sent[i + 1] then call('ZREM', out, sent[i]) end
  end
  for _, webhook in ipairs(call('LPOP', line, math.max(args.each - call('ZCARD', out), 0)) or {}) do
    if call('ZSCORE', outbox, webhook) == 'inf' then take(tenant, webhook) end
  end
  if call('EXISTS', out, line) == 0 then call('SREM', key('webhook_tenants'), tenant) end
end

for _, webhook in ipairs(due('webhooks', 2000)) do
  local tenant = string.match(webhook, '[^:]+')
  local out = key('webhooks_out', tenant)
  if call('ZSCORE', out, webhook) or call('ZCARD', out) < args.each then
    take(tenant, webhook)
  else
    call('ZADD', outbox, 'inf', webhook)
    call('RPUSH', key('webhooks_waiting', tenant), webhook)
  end
end
return cjson.encode(taken)
