-- Whether an artifact link or a preview URL may still work. `linked` has the last expiry of all artifact links,
-- and that of each sandbox's previews.
for _, name in ipairs(call('ZRANGEBYSCORE', key('linked'), now, '+inf', 'LIMIT', 0, 100)) do
  local sandbox = load_job(name)
  if name == 'artifacts' or sandbox and not sandbox.finished then return 'true' end
  call('ZREM', key('linked'), name)
end
return cjson.encode(call('ZCOUNT', key('linked'), now, '+inf') > 0)
