-- End an attempt with its result, ARGV[2]. Its log and artifacts are in the object store by now.
local job = fenced_job()
if not job then return 'false' end
if #ARGV[2] > 0 then
  call('HSET', job.key, 'result', ARGV[2], 'log:' .. job.attempts, log_token(job) .. ' ' .. args.stored)
  call('DEL', key('tail', job.id, job.attempts))
end
-- A fault or a cancel can come after the score was read, and a later attempt must not inherit it.
if args.score and (args.outcome == 'succeeded' or args.outcome == 'failed') then call('HSET', job.key, 'score', args.score) end
if args.cwd then call('HSET', job.key, 'cwd', args.cwd) end
for name, by in pairs(args.counts) do add_to_counter(name, by) end

-- Faults in a row take a worker out of placement, for twice as long each time. One job that faults again
-- and again counts once: the cause may be the job. What a tenant can cause counts once for each tenant.
local worker = key('worker', job.worker)
if args.anywhere then
  call('HSET', worker, 'last_fault', args.reason)
elseif args.outcome == 'fault' or args.by_tenant then
  local after, pause, last = unpack(call('HMGET', worker, 'quarantine_after', 'quarantine_time', 'fault_job'))
  call('HSET', worker, 'fault_job', job.id, 'last_fault', args.reason)
  local is_new = last ~= job.id
  if args.by_tenant then
    local tenants = cjson.decode(call('HGET', worker, 'fault_tenants') or '{}')
    is_new, tenants[job.tenant] = not tenants[job.tenant], true
    call('HSET', worker, 'fault_tenants', cjson.encode(tenants))
  end
  local beyond = is_new and call('HINCRBY', worker, 'streak', 1) - after
  if tonumber(after) > 0 and beyond and beyond >= 0 then
    call('HSET', worker, 'quarantined', now + pause * 2 ^ math.min(beyond, 5))
    mark('worker', job.worker)
  end
elseif args.outcome ~= 'cancelled' and args.outcome ~= 'errored' then
  call('HDEL', worker, 'streak', 'fault_job', 'fault_tenants')
end

-- A template is its maker's for as long as nobody else has built a version. Somebody may have made it during this build.
if args.version and args.outcome == 'succeeded' then
  local makers, name = key('template_makers', job.tenant), args.version.name
  local actor, limited = unpack(call('HMGET', job.key, 'actor', 'maker'))
  if call('HEXISTS', key('templates', job.tenant), name) == 0 then
    call('HSET', makers, name, actor or '')
  elseif call('HGET', makers, name) ~= actor and limited then
    args.outcome, args.exit_code = 'cancelled', nil
    args.reason = 'another token made the template ' .. name .. ' meanwhile, and replacing it needs the role `templates`'
  elseif call('HGET', makers, name) ~= actor then
    call('HDEL', makers, name)
  end
end

-- A build's pending snapshot becomes a version of its template. No number is ever given twice.
if args.version and args.outcome == 'succeeded' then
  local name, id = args.version.name, job.pending
  local number = call('HINCRBY', key('last_versions', job.tenant), name, 1)
  call('HSET', key('snapshot', id), 'document', args.version.document, 'details', args.version.details)
  count_snapshot(id)
  call('HSET', key('versions', job.tenant, name), number, id)
  call(args.version.current == false and 'HSETNX' or 'HSET', key('templates', job.tenant), name, number)
  call('HSET', job.key, 'built', name .. '@' .. number)
  call('HDEL', job.key, 'pending')  -- its hold is the template's now
  job.pending = nil
  audit(job.tenant, {event = 'template.built', subject = name, version = number, job = job.id})
  for _, tag in ipairs(args.version.tags or {}) do
    set_tag(job.tenant, name, tag, number, call('HGET', job.key, 'actor') or nil)
  end
end

if args.returned then job.max_faults = call('HINCRBY', job.key, 'max_faults', 1) end
if args.lasting and call('ZCARD', key('leases')) == 1 then job.max_faults = 0 end  -- nowhere else to try
-- A worker hears only that it must cancel, and not why.
local reason = args.outcome == 'cancelled' and not job.sandbox and job.cancel or args.reason
end_attempt(job, args.outcome, reason, args.exit_code)
return 'true'
