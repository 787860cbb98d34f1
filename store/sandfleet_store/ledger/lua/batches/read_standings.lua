-- For each of some jobs of a batch: 'last' if its counts include the job, 'earlier' if they include another run of
-- its item instead, and 'dropped' if that item was not sent again after a recount.
local mark, standings = counted_mark(args.id), {}
for _, id in ipairs(args.ids) do
  local name, item, finished = unpack(call('HMGET', key('job', id), 'item', 'counts_as', 'finished'))
  local last = name and read_entry(args.id, (last_run(args.id, item or name)))
  if not finished then
    standings[id] = 'last'
  elseif not last then
    standings[id] = tonumber(finished) >= (tonumber(mark) or 0) and 'last' or 'dropped'
  elseif last.ended and last.mark ~= mark then
    standings[id] = 'dropped'
  else
    standings[id] = last.id == id and 'last' or 'earlier'
  end
end
return cjson.encode(standings)
