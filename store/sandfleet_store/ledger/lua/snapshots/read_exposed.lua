-- One page of a tenant's `snapshots` or `sandboxes`: the source, snapshot, lane and grant of each whose
-- memory was given secrets and can still be started from.
local PAGE = 200
local page = call('ZRANGEBYSCORE', key(args.index, args.tenant), '(' .. args.after, '+inf', 'WITHSCORES', 'LIMIT', 0, PAGE)
local found = {}

local function add(source, snapshot, record)
  local lane, grant, no_memory = unpack(call('HMGET', record, 'lane', 'grant', 'disk_only'))
  if snapshot and no_memory then return end
  if grant and cjson.decode(grant).secrets then found[#found + 1] = {source, snapshot, lane, grant} end
end

for i = 1, #page, 2 do
  local id = page[i]
  if args.index == 'snapshots' then
    local source, hidden, expires, holds = unpack(call('HMGET', key('snapshot', id), 'source', 'hidden', 'expires', 'holds'))
    if source and not hidden and (tonumber(expires) > now or tonumber(holds) > 0) then add(source, id, key('snapshot', id)) end
  else
    local job = load_job(id)
    if job and job.live then
      add(id, false, job.key)
    elseif job and job.source then
      add(id, job.source, key('snapshot', job.source))
    end
  end
end
return cjson.encode({found = found, next = #page == 2 * PAGE and page[#page]})
