-- What a job waits for besides its delay: some of its parents, or the first of a line that it stands in.
local job = load_job(args.id)
if not job then return end
local count = call('SCARD', key('parents', job.id))
if count > 0 then return cjson.encode({parents = call('SRANDMEMBER', key('parents', job.id), 3), jobs = count}) end
local function behind(kind, name, line)
  local ahead = call('ZRANK', line, job.id)
  return ahead and ahead > 0 and cjson.encode({line = kind, name = name, first = first_in(line), jobs = ahead})
end
local found = job.group and behind('group', job.group, group_line(job))
for _, mount in ipairs(mounts_of(job)) do
  found = found or behind('volume', mount.name, key('holders', job.tenant, mount.name))
end
return found or nil
