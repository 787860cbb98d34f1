-- What `set_network` and `reset` have in common. A server has checked the change against the record that it read.

local function request_key(job) return args.request and key('once', job.tenant, 'request:' .. args.request) end

-- 'done' for a repeat, and 'stale' if the server must read the record again.
local function reason_to_skip(job)
  if not job then return '"stale"' end
  if request_key(job) and call('EXISTS', request_key(job)) == 1 then return '"done"' end
  local grant, changes = unpack(call('HMGET', job.key, 'grant', 'changes'))
  local is_same = (grant or '{}') == args.seen_grant and tonumber(changes or 0) == args.seen_changes
  if job.finished or job.cancel or job.state == 'held' or not is_same then return '"stale"' end
end

-- For a sandbox that is in no lane.
local function record_change(job, event)
  local lane = cjson.decode(job.lane)
  lane[8] = args.has_network
  job.lane = cjson.encode(lane)
  call('HSET', job.key, 'grant', args.grant, 'lane', job.lane, 'changes', args.seen_changes + 1)
  if request_key(job) then
    call('SET', request_key(job), job.id .. ' ' .. args.content, 'PX', args.remember)
    count_expiring(job.tenant, request_key(job))
  end
  count_job(job)
  audit(job.tenant, {event = event, subject = job.id, actor = args.actor, more = args.noted})
  announce('log:' .. job.id)
end
