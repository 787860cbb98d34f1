-- Queue a sandbox that is in the state `state`, to go on from its last snapshot. Returns false for a lost one
-- whose disk may yet be rescued: its worker has `rescue_within` from its last word, or from the fleet's return.
local job = load_job(args.id)
if not job or job.state ~= args.state or job.worker or job.waits or job.paused then return 'true' end
if job.state == 'lost' then
  local awaited, last_run, last_worker, reason = unpack(
    call('HMGET', job.key, 'awaited', 'last_run', 'last_worker', 'reason'))
  if awaited and math.max(awaited, call('HGET', key('pulse'), 'back') or 0) + args.rescue_within > now then
    return 'false'
  elseif last_worker and not (awaited or last_run) then  -- lost under 0.1.0, which kept no disk
    call('HSET', job.key, 'awaited', 0, 'lost_cause', reason or '')
  end
end
if args.only_ask or not job.source then return 'true' end

if job.state == 'queued' then
  leave_lane(job)
  call('ZREM', key('backoff'), job.id)
else
  call('HSET', job.key, 'woken_from', job.state, 'queued', now, 'faults', 0)
  set_state(job, 'queued')
end
call('HDEL', job.key, 'reason', 'not_before', 'disk_only')
if args.disk_only or call('HEXISTS', job.key, 'boots') == 1 or call('HEXISTS', key('snapshot', job.source), 'disk_only') == 1 then
  call('HSET', job.key, 'disk_only', 1)
end
follow_trace(job)
choose_lane(job)
enter_lane(job)
announce('log:' .. job.id)
return 'true'
