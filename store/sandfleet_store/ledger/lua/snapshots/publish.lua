-- Record a snapshot whose parts are all stored, as the attempt's `pending` one. It is hidden, and goes with
-- the attempt, unless a later change keeps it. Returns 'missing' if a part was collected meanwhile.
-- A rescued disk has no attempt any more: `rescue` describes its run, and it waits a while for `sandboxes/rescue`.
local RESCUE_WAITS = 3600000
local job = args.rescue or fenced_job()
if not job then return '"fenced"' end
local name, size = key('snapshot', args.snapshot), 0
if call('EXISTS', name) == 1 then return '"published"' end
for _, each in ipairs(args.parts) do
  if call('EXISTS', key('part', each)) == 0 then return '"missing"' end
end

for _, each in ipairs(args.parts) do
  local part = load_part(each)
  use_part(part, job.tenant, 1)
  if not part.shared then size = size + (part.total or part.size) end
end
local worker = args.rescue or hash(key('worker', job.worker))
call('HSET', name, 'format', args.format, 'id', args.snapshot, 'tenant', job.tenant, 'source', job.id,
  'manifest', args.manifest, 'parts', cjson.encode(args.parts), 'size', size, 'lane', job.lane,
  'worker', job.worker, 'compat', worker.compat, 'platform', worker.platform,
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
