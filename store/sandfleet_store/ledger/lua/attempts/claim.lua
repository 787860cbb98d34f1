-- Start an attempt. Only the first claim of an assignment wins; the same token may ask again, since its
-- reply can be lost.
local job = load_job(args.id)
if not job or job.lease ~= args.lease then return end
if job.token ~= args.token then
  if job.token or next_attempt(job) ~= args.attempt then return end
  open_meter(job, args.token)
  set_state(job, 'running')
  call('ZREM', key('unclaimed'), job.id)
  call('HDEL', job.key, 'result', 'reason', 'avoid', 'discarded')
  call('HSET', job.key, 'token', args.token, 'attempts', args.attempt, 'claimed', now)
  if not (job.resume or job.sandbox) then
    call('HSET', job.key, 'started', now, 'log:' .. args.attempt, args.token .. ' 0')
  end
  if job.volumes then mount_volumes(job) end
  audit(job.tenant, {event = job.resume and 'attempt.resumed' or 'attempt.started', subject = job.id,
                     attempt = args.attempt, worker = job.worker})
  announce('log:' .. job.id)
else
  call('HSET', job.key, 'token', args.token)  -- a write, so that a WAIT behind it covers the first claim
end
local spec, summary, uploads, claimed, log, disk_only = unpack(
  call('HMGET', job.key, 'spec', 'summary', 'uploads', 'claimed', 'log:' .. args.attempt, 'disk_only'))
-- A damaged upload may have been sent again since the submit, and then its first object is garbage.
local objects = cjson.decode(uploads)
for sha256, object in pairs(objects) do objects[sha256] = call('HGET', key('upload', job.tenant, sha256), 'object') or object end
if next(objects) then uploads = cjson.encode(objects) end
local rules, policy, owner = unpack(call('HMGET', key('tenant', job.tenant), 'rules', 'policy', 'owner'))
local templates = {}
for ref, id in pairs(versions_of(job)) do templates[ref] = {id, call('HGET', key('snapshot', id), 'document')} end
local volumes = {}
for name, id in pairs(cjson.decode(job.volumes and call('HGET', job.key, 'mounted') or '{}')) do
  volumes[name] = id ~= '' and call('HMGET', key('snapshot', id), 'volume', 'document')
end
local snapshot = job.resume or job.source
return cjson.encode({
  tenant = job.tenant, spec = spec, summary = summary, uploads = uploads, waited = claimed - job.queued,
  rules = {rules = rules, policy = policy, owner = owner},
  templates = templates, volumes = volumes, builds = call('HGET', job.key, 'builds'),
  stock = {pinned_at(job), tonumber(call('GET', key('shared_builds_revision')) or 0)},
  trace = call('HGET', job.key, 'trace') or nil,
  has_inputs = call('HEXISTS', job.key, 'has_inputs') == 1,
  changed = call('HEXISTS', job.key, 'changes') == 1 and call('HGET', job.key, 'grant'),
  sandbox = job.sandbox, log = log, last_try = tonumber(job.retried) >= tonumber(job.retries),
  has_faults_left = tonumber(job.faults) < tonumber(job.max_faults),
  graded = job.grades and {
    id = job.grades, state = call('HGET', key('job', job.grades), 'ending'), cwd = call('HGET', key('job', job.grades), 'cwd') or nil,
  },
  origin = snapshot and {
    manifest = call('HGET', key('snapshot', snapshot), 'manifest'),
    own = job.resume ~= nil
      or (call('HGET', key('snapshot', snapshot), 'source') == job.id and call('HGET', job.key, 'reset_to') ~= snapshot),
    disk_only = not job.resume and disk_only ~= false,
  },
})
