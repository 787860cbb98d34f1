-- Queue or cancel the jobs that start from one which has ended. Returns true while there may be more.
local parent = call('HRANDFIELD', key('ended_parents'))
if not parent then return 'false' end
local noted = call('HGET', key('ended_parents'), parent)
-- 0.1.0 noted only the snapshot.
local ending = string.sub(noted, 1, 1) == '{' and cjson.decode(noted) or ending_of(parent)
  or {snapshot = noted ~= '' and noted}
for _, id in ipairs(call('SPOP', key('dependants', parent), 500)) do follow_parent(load_job(id), ending) end
if call('EXISTS', key('dependants', parent)) == 0 then call('HDEL', key('ended_parents'), parent) end
return 'true'
