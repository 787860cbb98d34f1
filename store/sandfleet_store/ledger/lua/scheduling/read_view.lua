-- Read what placement needs, at one instant: all of it, or with `since` only what was marked after that stamp.
-- Its cost does not depend on the number of queued jobs.
local MOST_HEADS = 1024  -- of all lanes together, though each gets one
local SHARE = {'rules', 'turn', 'used_slots', 'used_cpus', 'used_memory', 'used_disk'}

local view = {
  now = now, floor = tonumber(call('GET', key('turn')) or 0), stamp = tonumber(call('GET', key('stamp')) or 0),
  shared = call('SCARD', key('tenants')) > 1, workers = {}, tenants = {}, lanes = {}, preemptible = {}, samples = {},
}
-- A stamp from the future means that Redis has lost writes.
local marked = args.since and args.since <= view.stamp
  and call('ZRANGEBYSCORE', key('marks'), string.format('(%d', args.since), '+inf', 'LIMIT', 0, KEPT_MARKS)
view.whole = not marked or #marked == KEPT_MARKS

local names = {worker = {}, tenant = {}, lane = {}}
if view.whole then
  names.worker, names.lane = call('SMEMBERS', key('workers')), call('SMEMBERS', key('lanes'))
else
  for _, text in ipairs(marked) do
    local what, name = string.match(text, '(%a+):(.*)')
    table.insert(names[what], name)
  end
end

for _, name in ipairs(names.worker) do view.workers[name] = hash(key('worker', name)) end

-- With the snapshot or the template version that the job starts from. Each one's sample is sent once.
local function read_head(id)
  local job = call('HMGET', key('job', id), 'seq', 'queued', 'avoid', 'prefer', 'resume', 'source', 'versions')
  local origin = job[5] or job[6] or job[7] and select(2, next(cjson.decode(job[7]))) or false
  if origin and not view.samples[origin] then view.samples[origin] = call('HGET', key('snapshot', origin), 'sample') or '' end
  return {id, job[1], job[2], job[3], job[4], origin}
end

local depth = math.min(args.depth, math.ceil(MOST_HEADS / math.max(#names.lane, 1)))
for _, lane in ipairs(names.lane) do
  table.insert(names.tenant, cjson.decode(lane)[2])
  local heads = {}
  for i, id in ipairs(depth > 0 and call('ZRANGE', key('lane', lane), 0, depth - 1) or {}) do
    heads[i] = read_head(id)
  end
  view.lanes[lane] = {length = call('ZCARD', key('lane', lane)), heads = heads}
end

for _, tenant in ipairs(names.tenant) do
  if not view.tenants[tenant] then
    local share = {}
    for i, value in ipairs(call('HMGET', key('tenant', tenant), unpack(SHARE))) do share[SHARE[i]] = value or nil end
    view.tenants[tenant] = share
  end
end

-- The jobs that could be frozen for a queued one, least urgent first.
if args.depth > 0 and call('EXISTS', key('preemptible')) == 1 then
  local top = view.whole and 0 or args.top  -- the highest priority among the lanes that the caller knows
  for _, lane in ipairs(names.lane) do top = math.max(top, string.match(lane, '%d+')) end
  for i, id in ipairs(call('ZRANGEBYSCORE', key('preemptible'), '-inf', '(' .. top, 'LIMIT', 0, 8 * args.depth)) do
    view.preemptible[i] = {id, unpack(call('HMGET', key('job', id), 'lane', 'worker', 'claimed', 'suspensions', 'preempt'))}
  end
end
return cjson.encode(view)
