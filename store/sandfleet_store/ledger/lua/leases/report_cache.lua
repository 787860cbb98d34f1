-- Take the sketch of a worker's cache. It has a key of its own, so that a renewal never moves it.
-- False if the lease is lost.
local name = key('worker', args.name)
if call('HGET', name, 'lease') ~= args.lease then return 'false' end
call('SET', key('sketch', args.name), args.sketch)
call('HSET', name, 'sketch_id', args.sketch_id)
mark('worker', args.name)
return 'true'
