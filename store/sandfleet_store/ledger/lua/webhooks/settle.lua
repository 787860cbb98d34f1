-- Record one try of a webhook. Returns 'delivered', 'retrying' or 'abandoned'.
local webhook = args.tenant .. ':' .. args.id
if not call('ZSCORE', key('webhooks'), webhook) then return end
local outcome = args.failure and 'abandoned' or 'delivered'
local pause = args.failure and args.pauses[call('HINCRBY', key('webhook_tries'), webhook, 1)]
if pause then
  outcome = 'retrying'
  call('ZADD', key('webhooks'), now + pause, webhook)
else
  call('ZREM', key('webhooks'), webhook)
  call('HDEL', key('webhook_tries'), webhook)
end
if load_job(args.id) then
  call('HSET', key('job', args.id), 'webhook_state', outcome .. (args.failure and ': ' .. args.failure or ''))
end
add_to_counter('webhooks|' .. outcome, 1)
return cjson.encode(outcome)
