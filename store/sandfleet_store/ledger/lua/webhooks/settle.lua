-- Record one try of a webhook. Returns 'delivered', 'retrying' or 'abandoned'.
local webhook = args.tenant .. ':' .. args.id
if not call('ZSCORE', key('webhooks'), webhook) then return end
local changes = cjson.decode(call('HGET', key('webhook_changes'), webhook) or '[]')  -- of a sandbox
if changes[1] and changes[1].number ~= args.change then return end
local outcome = args.failure and 'abandoned' or 'delivered'
local pause = args.failure and args.pauses[call('HINCRBY', key('webhook_tries'), webhook, 1)]
local is_last = true
if pause then
  outcome = 'retrying'
  call('ZADD', key('webhooks'), now + pause, webhook)
elseif changes[2] then
  table.remove(changes, 1)
  call('HSET', key('webhook_changes'), webhook, cjson.encode(changes))
  call('ZADD', key('webhooks'), now, webhook)
  call('HDEL', key('webhook_tries'), webhook)
  is_last = false
else
  call('ZREM', key('webhooks'), webhook)
  call('HDEL', key('webhook_changes'), webhook)
  call('HDEL', key('webhook_tries'), webhook)
end
if load_job(args.id) then
  local state = is_last and outcome .. (args.failure and ': ' .. args.failure or '') or 'pending'
  call('HSET', key('job', args.id), 'webhook_state', state)
end
add_to_counter('webhooks|' .. outcome, 1)
return cjson.encode(outcome)
