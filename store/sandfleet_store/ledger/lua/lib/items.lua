-- Which jobs of a named batch its counts include: all that are unfinished, and of the ended ones each item's last run.
--
-- `items` has an entry for each job that can be recognised: `ID` until it has ended, and then `ID STATE ENDED MARK`.
-- MARK is the batch's `recounted` while the job is counted. A rerun, or a job with a new parent, has an entry of its own
-- but `counts_as` the same item. For such an item, `last_runs` has the name of the last run's entry and its rerun number.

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
  local name, rerun = string.match(call('HGET', key('last_runs', batch), item) or '', '(%S+) (%S+)')
  return name or item, tonumber(rerun or 0)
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
  local before = last_run(batch, item)
  if before == name then return end
  set_counted(batch, before, false)
  if name == item then
    call('HDEL', key('last_runs', batch), item)
  else
    call('HSET', key('last_runs', batch), item, name .. ' ' .. rerun)
  end
end

-- With the time 0 it runs again when it is next added.
local function end_entry(job, again)
  write_entry(job.batch, job.item, {id = job.id, state = job.state, ended = again and 0 or now, mark = counted_mark(job.batch)})
  if last_run(job.batch, job.counts_as or job.item) ~= job.item then set_counted(job.batch, job.item, false) end
end
