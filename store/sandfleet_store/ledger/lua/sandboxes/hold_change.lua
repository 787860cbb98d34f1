-- Note a change of a sandbox that needs an approval, in place of any earlier one. A repeat keeps its number and verdict.
local job = load_job(args.id)
if not job or job.finished or call('HGET', job.key, 'change') == args.change then return end
local number = call('HINCRBY', job.key, 'change_number', 1)
call('HSET', job.key, 'change', args.change)
call('HDEL', job.key, 'change_verdict')
count_job(job)
audit(job.tenant, {event = 'sandbox.change_held', subject = job.id, change = number, more = args.change})
