-- Read all that placement needs, at one instant. Its cost does not depend on the number of queued jobs.
local view = {
  now = now, floor = tonumber(call('GET', key('turn')) or 0), workers = {}, tenants = {}, lanes = {}, preemptible = {},
}
local free_slots = 0
for _, name in ipairs(call('SMEMBERS', key('workers'))) do
  local worker = hash(key('worker', name))
  view.workers[name] = worker
  if takes_jobs(worker) then
    free_slots = free_slots
      + math.min(worker.slots - (worker.used_slots or 0), worker.cpus - (worker.used_cpus or 0))
  end
end

if args.depth > 0 and free_slots <= 0 and call('EXISTS', key('preemptible')) == 0 then return cjson.encode(view) end

-- The jobs that could be frozen for a queued one, least urgent first.
local lanes, top = call('SMEMBERS', key('lanes')), 0
for _, lane in ipairs(lanes) do top = math.max(top, cjson.decode(lane)[1]) end
for i, id in ipairs(call('ZRANGEBYSCORE', key('preemptible'), '-inf', '(' .. top, 'LIMIT', 0, 8 * args.depth)) do
  view.preemptible[i] = {id, unpack(call('HMGET', key('job', id), 'lane', 'worker', 'claimed', 'suspensions', 'preempt'))}
end

local depth = math.min(args.depth, free_slots + #view.preemptible)
if args.depth > 0 and depth <= 0 then return cjson.encode(view) end
for _, lane in ipairs(lanes) do
  local tenant = cjson.decode(lane)[2]
  view.tenants[tenant] = view.tenants[tenant] or hash(key('tenant', tenant))
  local heads = {}
  if depth > 0 then
    for i, id in ipairs(call('ZRANGE', key('lane', lane), 0, depth - 1)) do
      heads[i] = {id, unpack(call('HMGET', key('job', id), 'seq', 'queued', 'avoid', 'prefer'))}
    end
  end
  view.lanes[lane] = {length = call('ZCARD', key('lane', lane)), heads = heads}
end
return cjson.encode(view)
