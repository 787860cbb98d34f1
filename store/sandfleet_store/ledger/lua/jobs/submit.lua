-- Accept jobs into their lanes, up to the first that is refused. After ARGV[1] come two texts for each: its
-- spec, and the part of it that listings show. Two more follow for one that has a `grade`.
local batch = args.batch and hash(key('batch', args.batch))
if batch and batch.tenant ~= args.tenant then return cjson.encode({{refused = 'no_batch', batch = args.batch}}) end
if batch and batch.stop then return cjson.encode({{refused = 'stopped', batch = batch.id, reason = batch.reason}}) end
local max_queued = cjson.decode(call('HGET', key('tenant', args.tenant), 'rules')).max_queued

-- Both answers to a repeat write, so that a WAIT behind them also covers the first submit.
local function repeated(new, once)
  local earlier = once and call('GET', once)
  if not earlier then return nil end
  local id, content = string.match(earlier, '(%S+) (%S+)')
  if content ~= new.content then return {refused = 'conflict', id = id} end
  call('SET', once, earlier, 'KEEPTTL')
  return {id = id}
end

-- The job that stands for an item of the batch. Otherwise nil, and whether there is a job to be replaced.
local function recognised(new)
  local entry = new.item and read_entry(batch.id, new.item)
  if not entry then return nil end
  -- A later item may start from its VM, which is not kept as long as its result.
  local keep = new.name and new.after ~= 'destroy' and math.min(args.keep_jobs, new.keep) or args.keep_jobs
  if entry.ended and entry.ended <= math.max(now - keep, 0) then return nil, true end
  local item = new.counts_as or new.item
  note_run_again(batch.id, item, new.item, new.rerun or 0)
  set_counted(batch.id, (last_run(batch.id, item)), true)
  call('HSET', key('batch', batch.id), 'id', batch.id)
  return {id = entry.id}
end

-- An item's idempotency key has given it a job that `recognised` would have replaced, or knows by another name.
local function count_repeat(new, id)
  local its_batch, name = unpack(call('HMGET', key('job', id), 'batch', 'item'))
  name = its_batch == batch.id and name or last_run(batch.id, new.counts_as or new.item)
  local entry = read_entry(batch.id, name)
  if entry and entry.id == id then set_counted(batch.id, name, true) end
end

-- Fills `endings` with those of its parents that have ended.
local function parent_refusal(new, endings)
  for _, id in ipairs(new.parents or {}) do
    local tenant, finished = unpack(call('HMGET', key('job', id), 'tenant', 'finished'))
    endings[id] = tenant == args.tenant and finished and ending_of(id) or new.endings and new.endings[id]
    if tenant ~= args.tenant and not endings[id] then return {refused = 'parent', id = id} end
  end
  for _, id in ipairs(cjson.decode(new.sources or '[]')) do  -- retention may be deleting an archived one
    local finished = endings[id] and endings[id].finished
    if finished and call('HEXISTS', key('readers'), id) == 0
        and (finished <= now - args.keep_jobs or call('EXISTS', key('removed', id)) == 1) then
      return {refused = 'expired', id = id}
    end
  end
end

local function volume_refusal(new)
  for _, mount in ipairs(mounts_of(new)) do
    local exists, cached = call('EXISTS', volume_key(args.tenant, mount.name)) == 1, is_cache(args.tenant, mount.name)
    local refused = mount.mode == 'read_only' and not (exists or new.parents or new.delay or new.group) and 'no_volume'
      or mount.mode == 'exclusive' and cached and 'is_cache'
      or mount.mode == 'cache' and mount.save and exists and not cached and 'is_no_cache'
    if refused then return {refused = refused, name = mount.name} end
  end
end

local function refusal(new, size, uploads, versions)
  local full = stored_refusal(args.tenant, 0) or ledger_refusal(args.tenant, size + 3 * INDEX_BYTES + ITEM_BYTES * #(new.parents or {}))
  if full then return full end
  local queued, lanes = call('HGET', key('tenant', args.tenant), 'queued'), key('waiting_lanes', args.tenant)
  if tonumber(queued or 0) >= max_queued then return {refused = 'queued', count = tonumber(queued or 0), quota = max_queued} end
  if call('HLEN', lanes) >= args.max_lanes and call('HEXISTS', lanes, new.lane) == 0 then return {refused = 'lanes'} end
  for _, sha256 in ipairs(new.uploads) do
    uploads[sha256] = call('HGET', key('upload', args.tenant, sha256), 'object')
    if not uploads[sha256] then return {refused = 'upload', sha256 = sha256} end
  end
  for ref, id in pairs(versions) do
    if call('EXISTS', key('snapshot', id)) == 0 then return {refused = 'template', ref = ref} end
  end
end

local function join_batch(job, rerun)
  call('ZADD', key('members', batch.id), job.seq, job.id)
  if call('HINCRBY', key('batch', batch.id), 'unfinished', 1) == 1 then call('ZREM', key('idle_batches'), batch.id) end
  if not job.item then return end
  set_counted(batch.id, job.item, false)
  set_last_run(batch.id, job.counts_as or job.item, job.item, rerun)
  if call('HSET', key('items', batch.id), job.item, job.id) == 1 then call('INCR', key('batch_items')) end
end

local STORED = {
  'format', 'id', 'lane', 'cpus', 'memory', 'disk', 'retries', 'max_faults', 'backoff', 'webhook', 'keep', 'sandbox',
  'parent', 'disk_only', 'actor', 'grant', 'held', 'export', 'versions', 'builds', 'batch', 'item', 'after', 'when',
  'keep_unused', 'waits', 'group', 'sources', 'volumes', 'first_parent', 'name', 'grader', 'grades', 'task', 'rerun', 'maker',
  'keyed', 'on_expiry', 'trace', 'counts_as',
}
local function store(new, spec, summary, uploads, versions)
  for _, id in pairs(versions) do call('HINCRBY', key('snapshot', id), 'holds', 1) end
  for sha256 in pairs(uploads) do call('HINCRBY', key('upload', args.tenant, sha256), 'users', 1) end
  local fields = {
    'spec', spec, 'summary', summary, 'uploads', cjson.encode(uploads), 'seq', call('INCR', key('seq')),
    'tenant', args.tenant, 'created', now, 'queued', now, 'attempts', 0, 'retried', 0, 'faults', 0,
  }
  for _, field in ipairs(STORED) do
    if new[field] then fields[#fields + 1], fields[#fields + 2] = field, new[field] end
  end
  call('HSET', key('job', new.id), unpack(fields))
  return load_job(new.id)
end

-- Note all that it waits for, and queue or cancel it if that is settled already.
local function start_waiting(job, new, endings)
  local not_before = now + (new.delay or 0)
  if new.delay then
    job.not_before = not_before
    call('HSET', job.key, 'not_before', not_before)
    call('ZADD', key('backoff'), not_before, job.id)
  end
  if new.queue_timeout then
    job.start_by = not_before + new.queue_timeout
    call('HSET', job.key, 'start_by', job.start_by)
    call('ZADD', key('start_by'), job.start_by, job.id)
  end
  if job.group then call('ZADD', group_line(job), job.seq, job.id) end
  if new.supersede then
    call('HSET', key('superseding'), group_line(job), job.id .. ' ' .. job.seq .. ' 0')
    pending.follow_ups = true
  end
  for _, mount in ipairs(mounts_of(job)) do
    if mount.mode == 'exclusive' then make_volume(job.tenant, mount.name) end
  end
  for _, id in ipairs(cjson.decode(job.sources or '[]')) do call('HINCRBY', key('readers'), id, 1) end
  if new.snapshot and not new.parent and not start_from(job, new.snapshot) then
    return cancel_job(job, gone(new.snapshot), true)
  end
  if not new.parents then return admit(job) end
  if new.parent then
    imply_when(job, endings[new.parent] and endings[new.parent].after or call('HGET', key('job', new.parent), 'after'))
  end
  for _, id in ipairs(new.parents) do
    if endings[id] then note_parent(job, id, endings[id]) else wait_for(job, id) end
  end
  count_job(job)
  follow_parents(job)
end

-- It is in no index and no batch. `start_grading` lets it go, and no dependant's follow-up does.
local function store_grader(new, spec, summary)
  local grader = store(new, spec, summary, new.found, cjson.decode(new.versions or '{}'))
  call('SADD', key('parents', grader.id), grader.grades)
  call('HINCRBY', key('readers'), grader.grades, 1)
  set_state(grader, 'queued')
  audit(grader.tenant, {event = 'job.submitted', subject = grader.id, actor = new.actor, grades = grader.grades, more = new.noted})
end

local function submit(new, spec, summary, grade_spec, grade_summary)
  new.batch = args.batch
  -- Nothing says that its inputs are as they were, so it is known only until the batch is continued.
  if new.item and new.unchecked then new.item = new.item .. (batch.opened or '') end
  if new.item and (new.counts_as == new.item or not batch.name) then new.counts_as = nil end
  if new.item and not batch.name then  -- nobody can continue it, so an item is known only as long as a request
    new.once, new.item = new.once or 'request:' .. batch.id .. ':' .. new.item, nil
  end
  local once = new.once and key('once', args.tenant, new.once)
  local uploads, endings, versions = {}, {}, cjson.decode(new.versions or '{}')
  local reply, replaced = recognised(new)
  if not reply then
    reply = repeated(new, once)
    if reply and new.item and not reply.refused then count_repeat(new, reply.id) end
  end
  reply = reply or refusal(new, #spec + #summary, uploads, versions) or volume_refusal(new) or parent_refusal(new, endings)
  if new.grade and not reply then
    new.grade.found = {}
    reply = refusal(new.grade, #spec + #summary + #grade_spec + #grade_summary, new.grade.found, cjson.decode(new.grade.versions or '{}'))
  end
  if reply then return reply end
  if new.item and not replaced and call('HLEN', key('items', batch.id)) >= args.max_items then
    return {refused = 'full', batch = batch.id}
  end

  local job = store(new, spec, summary, uploads, versions)
  if batch then join_batch(job, new.rerun or 0) end
  set_state(job, new.held and 'held' or 'queued')
  audit(job.tenant, {event = kind_of(job) .. '.submitted', subject = job.id, actor = new.actor, more = new.noted})
  call('ZADD', key(job.sandbox and 'sandboxes' or 'jobs', job.tenant), job.seq, job.id)
  if new.lifetime then
    call('HSET', job.key, 'expires', now + new.lifetime)
    call('ZADD', key('deadlines'), now + new.lifetime, job.id)
  end
  if new.grade then store_grader(new.grade, grade_spec, grade_summary) end
  start_waiting(job, new, endings)
  if new.keyed then  -- a sandbox has its key for as long as it lives, which may be past any window
    call('SET', once, job.id .. ' ' .. new.content)
    set_charge(once, args.tenant, INDEX_BYTES / 2 + memory_of(once), 0)
    if job.finished then delete_expiring(once) end
  elseif once then
    call('SET', once, job.id .. ' ' .. new.content, 'PX', new.remember)
    count_expiring(args.tenant, once)
  end
  if not job.sandbox then add_to_counter('submitted', 1) end
  return {id = job.id, created = now, plain = job.state == 'queued' and not (job.sandbox or new.export or new.waits or new.grade)}
end

local replies, at = {}, 2
for i, new in ipairs(args.jobs) do
  local texts = new.grade and 4 or 2
  replies[i], at = submit(new, unpack(ARGV, at, at + texts - 1)), at + texts
  if replies[i].refused then break end
  if batch and new.name then call('HSET', key('names', batch.id), new.name, replies[i].id) end
end
if batch then count_batch(batch.id) end
return cjson.encode(replies)
