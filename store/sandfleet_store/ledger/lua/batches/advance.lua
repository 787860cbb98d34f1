-- One step of what is too much for one script: cancel the jobs of a stopped batch, or let parked jobs in
-- after its cap was raised. Returns true while there may be more.
local STEP = 200
local id = args.id or call('SRANDMEMBER', key('untended_batches'))
if not id or call('SISMEMBER', key('untended_batches'), id) == 0 then return 'false' end
local swept, reason = unpack(call('HMGET', key('batch', id), 'swept', 'reason'))
local done = 0
if swept then
  for _, member in ipairs(call('ZRANGEBYSCORE', key('members', id), '(' .. swept, '+inf', 'LIMIT', 0, STEP)) do
    local job = load_job(member)
    if not (job.finished or job.cancel) then cancel_job(job, 'its batch has ended: ' .. reason) end
    swept, done = job.seq, done + 1
  end
  call('HSET', key('batch', id), 'swept', swept)
else
  while done < STEP and unpark(id) do done = done + 1 end
end
if done < STEP then call('SREM', key('untended_batches'), id) end
return 'true'
