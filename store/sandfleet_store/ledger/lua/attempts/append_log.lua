-- Write ARGV[2] at `offset` of the attempt's live tail, which starts where its stored log ends.
-- Returns the tail's length, from which the worker goes on, or null for an attempt that is over.
local job = fenced_job()
if not job then return end
local field, tail = 'log:' .. job.attempts, key('tail', job.id, job.attempts)
local position = log_token(job) .. ' ' .. args.stored
if call('HGET', job.key, field) ~= position then
  call('HSET', job.key, field, position)
  call('DEL', tail)
end
if #ARGV[2] > 0 and args.offset <= call('STRLEN', tail) then call('SETRANGE', tail, args.offset, ARGV[2]) end
count_job(job)
announce('log:' .. job.id)
return cjson.encode(call('STRLEN', tail))
