-- Make its pending snapshot a sandbox's last one. With `keep` it runs on, and the snapshot is kept that long.
-- Otherwise it is frozen, or with `again` queued to go on elsewhere.
local job = fenced_job()
if not job then return 'false' end
if not job.pending then return 'true' end  -- a repeat
hold_snapshot(job, 'source', job.pending)
keep_snapshot(job.source, args.keep or 0)
release_field(job, 'pending')
local has_saved_volumes = save_volumes(job)
if args.keep then return 'true' end

local unsaved = job.volumes and call('HGET', job.key, 'unsaved')
if has_saved_volumes then
  call('HDEL', job.key, 'unsaved')
elseif unsaved then
  call('HSET', job.key, 'reason', 'what it last wrote to its volumes was not saved: ' .. unsaved)
end
release_versions(job, 'mounted')  -- its snapshot lists them
mark_run_saved(job, job.worker, job.token)
unassign(job)
add_to_counter('freezes', 1)
call('HINCRBY', job.key, 'freezes', 1)
if job.cancel then
  finish(job, 'cancelled', job.cancel)
elseif args.again and not job.paused then
  set_state(job, 'queued')
  call('HSET', job.key, 'queued', now, 'woken_from', 'frozen')
  choose_lane(job)
  enter_lane(job)
else
  set_state(job, 'frozen')
end
announce('log:' .. job.id)
return 'true'
