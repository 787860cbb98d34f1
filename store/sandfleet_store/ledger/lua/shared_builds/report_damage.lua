-- Nobody is given this build any more, and the next that is published takes its place.
local text = call('HGET', key('shared_builds'), args.id)
local build = text and cjson.decode(text)
if not build or build.damaged then return end
build.damaged = true
call('HSET', key('shared_builds'), args.id, cjson.encode(build))
call('INCR', key('shared_builds_revision'))
