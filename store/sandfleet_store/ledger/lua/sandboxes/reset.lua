-- Discard a sandbox's run, and queue it to start from `snapshot`, or else from its template. One that has room on a
-- worker keeps that, and the worker starts it when it next renews its lease. Returns 'unsaved' while its volumes lack something.
local job = load_job(args.id)
local skip = reason_to_skip(job)
if skip then return skip end
if job.paused or job.waits or job.parent or (args.snapshot and call('EXISTS', key('snapshot', args.snapshot)) == 0) then return '"stale"' end
if call('HEXISTS', job.key, 'unsaved') == 1 then return '"unsaved"' end

leave_lane(job)
call('ZREM', key('backoff'), job.id)
call('HDEL', job.key, 'reason', 'not_before', 'awaited', 'disk_only', 'boots', 'woken_from', 'reset_to', 'has_inputs')
if args.has_inputs then call('HSET', job.key, 'has_inputs', 1) end
-- No disk of the runs so far is to be rescued.
local last_run, last_worker = unpack(call('HMGET', job.key, 'last_run', 'last_worker'))
if last_run then mark_run_saved(job, last_worker or '', last_run) end
call('HSET', job.key, 'reset_after', job.attempts, 'queued', now, 'faults', 0)
if args.snapshot then
  hold_snapshot(job, 'source', args.snapshot)
  call('HSET', job.key, 'reset_to', args.snapshot, 'woken_from', 'frozen')
  if args.disk_only then call('HSET', job.key, 'disk_only', 1) end
else
  release_field(job, 'source')
end
follow_trace(job)
choose_lane(job)
record_change(job, 'sandbox.reset')
set_state(job, 'queued')

local compat = cjson.decode(job.lane)[7]
if job.worker then request_renewal(job.worker) end
if job.worker and (compat == '' or compat == call('HGET', key('worker', job.worker), 'compat')) then
  release_field(job, 'pending')
  release_versions(job, 'staged')
  call('HDEL', job.key, 'token', 'live', 'preempt')
  if job.token then call('HSET', job.key, 'discarded', job.token, 'deliveries', 1) end
  call('ZADD', key('unclaimed'), now + args.claim_within, job.id)
else
  if job.worker then unassign(job) end
  enter_lane(job)
end
return '"done"'
