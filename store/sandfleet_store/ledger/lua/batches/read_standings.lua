-- For each of some jobs of a batch: 'last' if its counts include the job, 'earlier' if they include a further try of
-- its item instead, and 'dropped' if another job stands for that try, or the item was not sent again after a recount.
local mark, standings = counted_mark(args.id), {}
for _, id in ipairs(args.ids) do
  local name, item, finished, rerun = unpack(call('HMGET', key('job', id), 'item', 'counts_as', 'finished', 'rerun'))
  local last_name, last_rerun, first = last_run(args.id, item or name or '')
  local last = name and read_entry(args.id, last_name)
  if not finished then
    standings[id] = 'last'
  elseif not last then
    standings[id] = tonumber(finished) >= (tonumber(mark) or 0) and 'last' or 'dropped'
  elseif last.ended and last.mark ~= mark then
    standings[id] = 'dropped'
  else
    rerun = tonumber(rerun or 0)
    local is_earlier = rerun < last_rerun and (rerun > 0 or name == (first or name))
    standings[id] = last.id == id and 'last' or is_earlier and 'earlier' or 'dropped'
  end
end
return cjson.encode(standings)
