-- Record a snapshot whose parts are all stored, as the attempt's `pending` one. It is hidden, and goes with
-- the attempt, unless a later change keeps it. Returns 'missing' if a part was collected meanwhile.
-- A rescued disk has no attempt any more: `rescue` describes its run, and it waits a while for `sandboxes/rescue`.
local RESCUE_WAITS = 3600000
local job = args.rescue or fenced_job()
if not job then return '"fenced"' end
local name = key('snapshot', args.snapshot)
if call('EXISTS', name) == 1 then return '"published"' end
for _, each in ipairs(args.parts) do
  if call('EXISTS', key('part', each)) == 0 then return '"missing"' end
end

-- Its tenant's bytes in these parts beyond those of its template. A pack that several need counts once.
local function size_of(parts)
  local counted, size = {}, 0
  local template, number = string.match(cjson.decode(job.lane)[3], '(.*)@(.*)')
  local version = template and call('HGET', key('versions', job.tenant, template), number)
  for _, image in ipairs(version and cjson.decode(call('HGET', key('snapshot', version), 'parts')) or {}) do
    counted[image] = true
    for _, pack in ipairs(packs_of(load_part(image))) do counted[pack] = true end
  end
  local function count(record)
    if counted[record] then return end
    local bytes, shared = unpack(call('HMGET', key('part', record), 'size', 'shared'))
    counted[record], size = true, size + (shared and 0 or bytes)
  end
  for _, part in ipairs(parts) do
    count(part.name)
    for _, pack in ipairs(part.shared and {} or part.packs) do count(pack) end
  end
  return string.format('%d', size)
end

-- For placement: the starts of some packs' names, evenly spaced, after that of their part. See `sketch.py`.
local POINTS, DIGITS = 32, 6
local function sample_of(parts)
  local packs, passed, words = 0, 0, {}
  for _, part in ipairs(parts) do packs = packs + #part.packs end
  local step = math.max(packs / POINTS, 1)
  local at = step / 2
  for _, part in ipairs(parts) do
    local word = string.sub(part.name, 1, DIGITS)
    while at < passed + #part.packs do
      word, at = word .. string.sub(part.packs[math.floor(at) - passed + 1], 1, DIGITS), at + step
    end
    passed = passed + #part.packs
    if #word > DIGITS then words[#words + 1] = word end
  end
  return table.concat(words, ' ')
end

local parts, meter_new_parts = {}, watch_new_parts(job)
for i, each in ipairs(args.parts) do
  parts[i] = load_part(each)
  parts[i].packs = packs_of(parts[i])
  use_part(parts[i], job.tenant, 1)
end
meter_new_parts()
local worker = args.rescue or hash(key('worker', job.worker))
call('HSET', name, 'format', args.format, 'id', args.snapshot, 'tenant', job.tenant, 'source', job.id,
  'manifest', args.manifest, 'parts', cjson.encode(args.parts), 'size', size_of(parts), 'lane', job.lane,
  'sample', sample_of(parts), 'worker', job.worker, 'compat', worker.compat, 'platform', worker.platform,
  'created', now, 'expires', now, 'hidden', 1, 'grant', job.grant or call('HGET', job.key, 'grant') or '{}')
audit(job.tenant, {event = 'snapshot.stored', subject = job.id, snapshot = args.snapshot})
call('ZADD', key('snapshots', job.tenant), call('INCR', key('seq')), args.snapshot)
if args.rescue then
  call('HSET', name, 'holds', 0, 'expires', now + RESCUE_WAITS)
  if args.rescue.compat == '' then call('HSET', name, 'disk_only', 1) end
  call('ZADD', key('snapshot_expiry'), now + RESCUE_WAITS, args.snapshot)
else
  hold_snapshot(job, 'pending', args.snapshot)
end
return '"published"'
