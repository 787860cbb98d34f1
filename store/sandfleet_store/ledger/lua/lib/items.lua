-- Which jobs of a named batch its counts include: all that are unfinished, and of the ended ones each item's last run.
--
-- `items` has an entry for each job that can be recognised: `ID` until it has ended, and then `ID STATE ENDED MARK`.
-- MARK is the batch's `recounted` while the job is counted. A rerun, or a job with a new parent, has an entry of its own
-- but `counts_as` the same item. For such an item, `last_runs` has the name of the last run's entry, its rerun number, and
-- the name of the first try that it follows. While other parents give the item another first try, `after:FIRST` has the
-- name and number of the last rerun that followed this one.

local function read_entry(batch, name)
  local id, state, ended, mark = string.match(call('HGET', key('items', batch), name) or '', '(%S+) ?(%S*) ?(%S*) ?(%S*)')
  return id and {id = id, state = state, ended = tonumber(ended), mark = mark}
end

local function write_entry(batch, name, entry)
  local mark = entry.mark ~= '' and entry.mark or nil
  call('HSET', key('items', batch), name, table.concat({entry.id, entry.state, string.format('%d', entry.ended), mark}, ' '))
end

local function counted_mark(batch) return call('HGET', key('batch', batch), 'recounted') or '' end

local function last_run(batch, item)
  local name, rerun, first = string.match(call('HGET', key('last_runs', batch), item) or '', '(%S+) (%S+) ?(%S*)')
  if not name then return item, 0, item end
  return name, tonumber(rerun), first ~= '' and first or rerun == '0' and name or nil
end

local function add_to_counts(batch, state, by)
  call('HINCRBY', key('batch', batch), 'n:' .. state, by)
  call('HINCRBY', key('batch', batch), 'replaced', 0 - by)
end

local function set_counted(batch, name, wanted)
  local entry, mark = read_entry(batch, name), counted_mark(batch)
  if not (entry and entry.ended) or (entry.mark == mark) == wanted then return end
  add_to_counts(batch, entry.state, wanted and 1 or -1)
  entry.mark = wanted and mark or '-'
  write_entry(batch, name, entry)
end

local function set_last_run(batch, item, name, rerun)
  local before, before_rerun, first = last_run(batch, item)
  if before == name then return end
  set_counted(batch, before, false)
  if rerun == 0 then
    if first and before_rerun > 0 then call('HSET', key('last_runs', batch), 'after:' .. first, before .. ' ' .. before_rerun) end
    call('HDEL', key('last_runs', batch), 'after:' .. name)
    first = name
  end
  if name == item then
    call('HDEL', key('last_runs', batch), item)
  else
    call('HSET', key('last_runs', batch), item, table.concat({name, rerun, first}, ' '))
  end
end

-- A run that has a job already is sent again. It takes the place of no later try that followed the same first one.
local function note_run_again(batch, item, name, rerun)
  local _, last_rerun, first = last_run(batch, item)
  if rerun == 0 and first and first ~= name then
    local latest, latest_rerun = last_run(batch, 'after:' .. name)
    set_last_run(batch, item, name, 0)
    if latest_rerun > 0 then set_last_run(batch, item, latest, latest_rerun) end
  elseif rerun >= last_rerun then
    set_last_run(batch, item, name, rerun)
  end
end

-- With the time 0 it runs again when it is next added.
local function end_entry(job, again)
  write_entry(job.batch, job.item, {id = job.id, state = job.state, ended = again and 0 or now, mark = counted_mark(job.batch)})
  if last_run(job.batch, job.counts_as or job.item) ~= job.item then set_counted(job.batch, job.item, false) end
end
