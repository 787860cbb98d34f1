-- Queue or cancel the jobs that start from one which has ended. Returns true while there may be more.
local parent = call('HRANDFIELD', key('ended_parents'))
if not parent then return 'false' end
local snapshot = call('HGET', key('ended_parents'), parent)
for _, id in ipairs(call('SPOP', key('dependants', parent), 500)) do start_from(load_job(id), snapshot) end
if call('EXISTS', key('dependants', parent)) == 0 then call('HDEL', key('ended_parents'), parent) end
return 'true'
