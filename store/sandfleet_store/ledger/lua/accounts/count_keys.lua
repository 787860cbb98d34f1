-- One step through all keys, counting what an earlier release stored without counting it. Returns the next cursor,
-- and the ended jobs among them, whose artifacts only the store knows.
local cursor, names = unpack(call('SCAN', args.cursor, 'MATCH', key('*'), 'COUNT', 300))
local ended = {}
local function tenant_in(rest) return string.match(rest, '[^:]+') end
local COUNT = {
  job = function(_, id)
    local job = load_job(id)
    count_job(job)
    if job.finished and not job.sandbox and job.attempts ~= '0' then ended[#ended + 1] = id end
  end,
  snapshot = function(_, id) count_snapshot(id) end,
  batch = function(_, id) count_batch(id) end,
  upload = function(name, rest) count_upload(tenant_in(rest), name) end,
  once = function(name, rest) count_expiring(tenant_in(rest), name) end,
  step = function(name, rest) count_step(tenant_in(rest), name) end,
  token = function(name) count_expiring(cjson.decode(call('GET', name)).tenant, name) end,
}
for _, name in ipairs(names) do
  local what, rest = string.match(name, '^sf:(%a+):(.*)')
  local job = what == 'job' and load_job(rest)
  if job then count_lane(job) end
  if job and job.sandbox then count_sandbox(job) end
  if COUNT[what] and job ~= nil and not charge_of(name) then COUNT[what](name, rest) end
end
return cjson.encode({cursor = cursor, ended = ended})
