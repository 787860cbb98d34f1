-- Record one try of a webhook. Returns 'delivered', 'retry' or 'abandoned'.
if not call('ZSCORE', key('webhooks'), args.webhook) then return 'null' end
local outcome = args.delivered and 'delivered' or 'abandoned'
local pause = not args.delivered and args.pauses[call('HINCRBY', key('webhook_tries'), args.webhook, 1)]
if pause then
  outcome = 'retry'
  call('ZADD', key('webhooks'), now + pause, args.webhook)
else
  call('ZREM', key('webhooks'), args.webhook)
  call('HDEL', key('webhook_tries'), args.webhook)
end
count('webhooks|' .. outcome, 1)
return cjson.encode(outcome)
