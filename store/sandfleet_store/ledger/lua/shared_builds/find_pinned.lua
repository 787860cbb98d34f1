-- One step through a tenant's `jobs` or `sandboxes`, for one that may yet start on stock as it was `before`.
local MOST = 500
local found = call('ZRANGEBYSCORE', key(args.index, args.tenant), '(' .. args.cursor, '+inf', 'WITHSCORES', 'LIMIT', 0, MOST)
for i = 1, #found, 2 do
  local job = load_job(found[i])
  local is_over = not job or job.finished or job.source or job.parent or (job.sandbox and (job.live or job.resume))
  if not is_over and pinned_at(job) < (args.before or now + 1) then return cjson.encode({cursor = '0', found = true}) end
end
return cjson.encode({cursor = #found == 2 * MOST and found[#found] or '0', found = false})
