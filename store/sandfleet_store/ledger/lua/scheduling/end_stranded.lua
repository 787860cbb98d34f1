-- Give up on snapshots that no worker can resume any more, as after an upgrade of QEMU. A suspended job
-- starts again, and one with `from` is cancelled. A sandbox can still be resumed with its disk only.
local since, online, resumable = now - args.grace, false, {[''] = true}
for _, name in ipairs(call('SMEMBERS', key('workers'))) do
  local lease, seen, compat = unpack(call('HMGET', key('worker', name), 'lease', 'seen', 'compat'))
  online = online or lease
  if lease or tonumber(seen) > since then resumable[compat] = true end
end
for _, lane in ipairs(online and call('SMEMBERS', key('lanes')) or {}) do
  for _, id in ipairs(resumable[cjson.decode(lane)[7]] and {} or call('ZRANGE', key('lane', lane), 0, 199)) do
    local job = load_job(id)
    if not job.sandbox and tonumber(job.queued) <= since then
      local worker, platform = unpack(call('HMGET', key('snapshot', job.resume or job.source), 'worker', 'platform'))
      local reason = 'its memory was saved with ' .. platform .. ', which no worker has any more'
      leave_lane(job)
      if job.resume then
        release_field(job, 'resume')
        note_ending(job, worker, 'fault', reason)
        after_fault(job, reason)
      else
        finish(job, 'cancelled', reason .. '; `disk_only` boots its files afresh', true)
      end
    end
  end
end
