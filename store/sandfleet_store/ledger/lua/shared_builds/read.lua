-- The keys that somebody waits for, and the builds unless the caller has this revision of them.
local revision = tonumber(call('GET', key('shared_builds_revision')) or 0)
return cjson.encode({
  revision = revision,
  wanted = call('ZRANGEBYSCORE', key('shared_builds_wanted'), now, '+inf'),
  builds = revision ~= args.revision and call('HVALS', key('shared_builds')) or nil,
})
