-- Accept jobs into their lanes, up to the first that is refused. After ARGV[1] come two texts for each: its
-- spec, and the part of it that listings show.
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

-- The job that stands for an item of the batch. Otherwise nil, and the state of the job to be replaced.
local function recognised(item)
  local entry = item and call('HGET', key('items', batch.id), item)
  if not entry then return nil end
  local id, state, ended = string.match(entry, '(%S+) ?(%S*) ?(%S*)')
  if ended ~= '' and tonumber(ended) <= math.max(now - args.keep_jobs, 0) then return nil, state end
  call('HSET', key('items', batch.id), item, entry)
  return {id = id}
end

local function refusal(new, size, uploads, versions)
  local full = stored_refusal(args.tenant, 0) or ledger_refusal(args.tenant, size + 3 * INDEX_BYTES)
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

local function join_batch(job, replaced)
  call('ZADD', key('members', batch.id), job.seq, job.id)
  if call('HINCRBY', key('batch', batch.id), 'unfinished', 1) == 1 then call('ZREM', key('idle_batches'), batch.id) end
  if replaced then call('HINCRBY', key('batch', batch.id), 'n:' .. replaced, -1) end
  if job.item and call('HSET', key('items', batch.id), job.item, job.id) == 1 then call('INCR', key('batch_items')) end
end

local STORED = {
  'format', 'id', 'lane', 'cpus', 'memory', 'disk', 'retries', 'max_faults', 'backoff', 'webhook', 'keep', 'sandbox',
  'parent', 'disk_only', 'actor', 'grant', 'held', 'export', 'versions', 'builds', 'batch', 'item', 'after', 'when',
  'keep_unused',
}
local function store(new, spec, summary, uploads)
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

local function submit(new, spec, summary)
  new.batch = args.batch
  -- Nothing says that its inputs are as they were, so it is known only until the batch is continued.
  if new.item and new.unchecked then new.item = new.item .. (batch.opened or '') end
  if new.item and not batch.name then  -- nobody can continue it, so an item is known only as long as a request
    new.once, new.item = new.once or 'request:' .. batch.id .. ':' .. new.item, nil
  end
  local once = new.once and key('once', args.tenant, new.once)
  local uploads, versions = {}, cjson.decode(new.versions or '{}')
  local reply, replaced = recognised(new.item)
  reply = reply or repeated(new, once) or refusal(new, #spec + #summary, uploads, versions)
  if reply then return reply end
  if new.item and not replaced and call('HLEN', key('items', batch.id)) >= args.max_items then
    return {refused = 'full', batch = batch.id}
  end

  for _, id in pairs(versions) do call('HINCRBY', key('snapshot', id), 'holds', 1) end
  for sha256 in pairs(uploads) do call('HINCRBY', key('upload', args.tenant, sha256), 'users', 1) end
  local job = store(new, spec, summary, uploads)
  if batch then join_batch(job, replaced) end
  set_state(job, new.held and 'held' or 'queued')
  audit(job.tenant, {event = kind_of(job) .. '.submitted', subject = job.id, actor = new.actor, more = new.noted})
  call('ZADD', key(job.sandbox and 'sandboxes' or 'jobs', job.tenant), job.seq, job.id)
  if new.lifetime then
    call('HSET', job.key, 'expires', now + new.lifetime)
    call('ZADD', key('deadlines'), now + new.lifetime, job.id)
  end
  local parent = new.parent and load_job(new.parent)
  if parent and not parent.finished then
    call('SADD', key('dependants', parent.id), job.id)
  elseif new.parent then
    follow_parent(job, ending_of(new.parent) or {state = new.parent_state, snapshot = new.snapshot, after = new.parent_after})
  elseif new.snapshot then
    start_from(job, new.snapshot)
  else
    enter_lane(job)
  end
  if once then
    call('SET', once, job.id .. ' ' .. new.content, 'PX', new.remember)
    count_expiring(args.tenant, once)
  end
  if not job.sandbox then add_to_counter('submitted', 1) end
  return {id = job.id, created = now, plain = job.state == 'queued' and not (job.sandbox or new.export)}
end

local replies = {}
for i, new in ipairs(args.jobs) do
  replies[i] = submit(new, ARGV[2 * i], ARGV[2 * i + 1])
  if replies[i].refused then break end
end
if batch then count_batch(batch.id) end
return cjson.encode(replies)
