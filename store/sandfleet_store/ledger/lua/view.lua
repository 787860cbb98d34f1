-- Read all that placement needs, at one instant. Its cost does not depend on the number of queued jobs.
local view = {now = now, floor = tonumber(call('GET', key('turn')) or 0), workers = {}, tenants = {}, lanes = {}}
local free_slots = 0
for _, name in ipairs(call('SMEMBERS', key('workers'))) do
  local worker = hash(key('worker', name))
  view.workers[name] = worker
  if takes_jobs(worker) then
    free_slots = free_slots
      + math.min(worker.slots - (worker.used_slots or 0), worker.cpus - (worker.used_cpus or 0))
  end
end

local depth = math.min(args.depth, free_slots)
if args.depth > 0 and depth <= 0 then return cjson.encode(view) end
for _, lane in ipairs(call('SMEMBERS', key('lanes'))) do
  local tenant = cjson.decode(lane)[2]
  view.tenants[tenant] = view.tenants[tenant] or hash(key('tenant', tenant))
  local heads = {}
  if depth > 0 then
    for i, id in ipairs(call('ZRANGE', key('lane', lane), 0, depth - 1)) do
      heads[i] = {id, unpack(call('HMGET', key('job', id), 'seq', 'queued', 'avoid'))}
    end
  end
  view.lanes[lane] = {length = call('ZCARD', key('lane', lane)), heads = heads}
end
return cjson.encode(view)
