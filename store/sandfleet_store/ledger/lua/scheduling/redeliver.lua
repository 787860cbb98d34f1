-- Return the assignments that nobody has claimed, to be sent again. After the last try the job goes back to
-- its lane, and the worker gets no more until it reports that it is consuming.
local again = {}
for _, id in ipairs(due('unclaimed', 1000)) do
  local job = load_job(id)
  if tonumber(job.deliveries) < args.tries then
    call('HINCRBY', job.key, 'deliveries', 1)
    call('ZADD', key('unclaimed'), now + args.claim_within, id)
    again[#again + 1] = {job = id, attempt = next_attempt(job), worker = job.worker}
    add_to_counter('redeliveries', 1)
  else
    call('HSET', key('worker', job.worker), 'consuming', 0)
    mark('worker', job.worker)
    take_back(job)
  end
end
return cjson.encode(again)
