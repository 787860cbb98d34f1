-- The number of sandboxes in each state. A few of each set are checked first, since a server or a worker of an
-- earlier release changes a sandbox without counting it. This only frees, so it also works on a full Redis.
local counts = {}
for _, state in ipairs(SANDBOX_STATES) do
  local set = key('sandboxes_in', state)
  for _, id in ipairs(call('SRANDMEMBER', set, 20)) do
    if call('HGET', key('job', id), 'state') ~= state then call('SREM', set, id) end
  end
  counts[state] = call('SCARD', set)
end
return cjson.encode(counts)
