-- Accept a job into its lane. ARGV[2] is its spec, and ARGV[3] the part of it that listings show.
local once = args.once and key('once', args.tenant, args.once)
local earlier = once and call('GET', once)
if earlier then
  local id, content = string.match(earlier, '(%S+) (%S+)')
  if content ~= args.content then return cjson.encode({refused = 'conflict', id = id}) end
  -- A write, so that a WAIT behind it also covers the first submit.
  call('SET', once, earlier, 'KEEPTTL')
  return cjson.encode({id = id})
end

local tenant = hash(key('tenant', args.tenant))
if tonumber(tenant.queued or 0) >= cjson.decode(tenant.rules).max_queued then
  return cjson.encode({refused = 'queued', count = tonumber(tenant.queued or 0)})
end
if tonumber(tenant.lanes or 0) >= args.max_lanes and call('SISMEMBER', key('lanes'), args.lane) == 0 then
  return cjson.encode({refused = 'lanes'})
end
local uploads = {}
for _, sha256 in ipairs(args.uploads) do
  uploads[sha256] = call('HGET', key('upload', args.tenant, sha256), 'object')
  if not uploads[sha256] then return cjson.encode({refused = 'upload', sha256 = sha256}) end
end

local versions = cjson.decode(args.versions or '{}')
for ref, id in pairs(versions) do
  if call('EXISTS', key('snapshot', id)) == 0 then return cjson.encode({refused = 'template', ref = ref}) end
end

for _, id in pairs(versions) do call('HINCRBY', key('snapshot', id), 'holds', 1) end
for sha256 in pairs(uploads) do call('HINCRBY', key('upload', args.tenant, sha256), 'users', 1) end
local seq, name = call('INCR', key('seq')), key('job', args.id)
call('HSET', name, 'spec', ARGV[2], 'summary', ARGV[3], 'uploads', cjson.encode(uploads), 'seq', seq,
  'created', now, 'queued', now, 'attempts', 0, 'retried', 0, 'faults', 0)
for _, field in ipairs({'format', 'id', 'tenant', 'lane', 'cpus', 'memory', 'disk', 'retries', 'max_faults',
                        'backoff', 'webhook', 'keep', 'sandbox', 'parent', 'disk_only',
                        'actor', 'grant', 'held', 'export', 'versions', 'builds'}) do
  if args[field] then call('HSET', name, field, args[field]) end
end
local job = load_job(args.id)
set_state(job, args.held and 'held' or 'queued')
audit(job.tenant, {event = kind(job) .. '.submitted', subject = job.id, actor = args.actor, more = args.noted})
call('ZADD', key(job.sandbox and 'sandboxes' or 'jobs', job.tenant), seq, job.id)
if args.lifetime then
  call('HSET', name, 'expires', now + args.lifetime)
  call('ZADD', key('deadlines'), now + args.lifetime, job.id)
end
local parent = args.parent and load_job(args.parent)
if parent and not parent.finished then
  call('SADD', key('dependants', parent.id), job.id)
elseif args.parent or args.snapshot then
  start_from(job, args.snapshot or (parent and call('HGET', parent.key, 'snapshot')))
else
  enter_lane(job)
end
if once then call('SET', once, job.id .. ' ' .. args.content, 'PX', args.remember) end
if not job.sandbox then count('submitted', 1) end
return cjson.encode({id = job.id, created = now, plain = job.state == 'queued' and not (job.sandbox or args.export)})
