-- Record what an attempt's VM is given, before it gets it. With `export`, also hold the job's artifacts.
local job = fenced_job()
if not job then return end
call('HSET', job.key, 'grant', args.grant)
if args.export then call('HSET', job.key, 'export', args.export) end
