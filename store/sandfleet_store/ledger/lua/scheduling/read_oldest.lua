-- Read how long the oldest queued job of each priority has waited.
local oldest = {}
for _, lane in ipairs(call('SMEMBERS', key('lanes'))) do
  local priority = tostring(cjson.decode(lane)[1])
  local queued = call('HGET', key('job', call('ZRANGE', key('lane', lane), 0, 0)[1]), 'queued')
  oldest[priority] = math.max(oldest[priority] or 0, now - queued)
end
return cjson.encode(oldest)
