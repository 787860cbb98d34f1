-- Approve or reject a sandbox's held change. That makes no change, but lets its owner make it. Returns the verdict
-- that stands, or nothing if another change has taken its place.
local MOST_APPROVED = 16
local job = load_job(args.id)
if not job or job.finished or tonumber(call('HGET', job.key, 'change_number') or 0) ~= args.number then return end
if call('HSETNX', job.key, 'change_verdict', args.verdict) == 1 then
  if args.verdict == 'approved' then
    local approved = cjson.decode(call('HGET', job.key, 'approved_changes') or '[]')
    if #approved == MOST_APPROVED then table.remove(approved, 1) end
    approved[#approved + 1] = call('HGET', job.key, 'change')
    call('HSET', job.key, 'approved_changes', cjson.encode(approved))
    count_job(job)
  end
  audit(job.tenant, {event = 'sandbox.change_' .. args.verdict, subject = job.id, change = args.number,
                     actor = args.actor, note = args.note})
end
return cjson.encode(call('HGET', job.key, 'change_verdict'))
