-- Give a sandbox the grant with its new network. Its worker learns of that when it renews its lease, if not before.
local job = load_job(args.id)
local skip = reason_to_skip(job)
if skip then return skip end
if job.worker and not job.live then return '"stale"' end  -- a worker that is starting it writes the grant too

local was_in_lane = call('ZSCORE', key('lane', job.lane), job.id)
if was_in_lane then leave_lane(job) end
record_change(job, 'sandbox.network_set')
if was_in_lane then enter_lane(job) end
if job.worker then request_renewal(job.worker) end
return '"done"'
