-- Usage on its way to the object store: rows of amounts by hour, template and labels.
-- The rows of one tenant and day fill a segment, which servers store once it is full or its day is over.
local HOUR = 3600000
local DAY = 24 * HOUR
local SEGMENT_BYTES = 1048576
local ROW_BYTES = 100  -- besides its name
local METER_LASTS = 7 * DAY  -- after its last report
-- Places in a list of amounts. A row has the first seven, as `Amounts` does, and a job's record all, as `JobUsage` does.
local AMOUNT = {cpu = 1, memory = 2, kept = 3, stored = 4, sent = 5, received = 6, runs = 7, read = 8, written = 9, peak = 10}

local function parse_amounts(text)
  local amounts = {}
  for word in string.gmatch(text or '', '%S+') do amounts[#amounts + 1] = tonumber(word) end
  return amounts
end

-- The first `count` amounts of the text, each raised by that of `more`. Lua's own formats lose digits.
local function plus_amounts(text, more, count)
  local amounts = parse_amounts(text)
  for i = 1, count do
    local old, new = amounts[i] or 0, more[i] or 0
    amounts[i] = string.format('%.0f', i == AMOUNT.peak and math.max(old, new) or old + new)
  end
  return table.concat(amounts, ' ')
end

-- `work` is JSON: the template and the labels.
local function add_to_row(tenant, hour, work, amounts)
  local open, day = key('usage_open', tenant), string.format('%d', math.floor(hour / 24))
  local id, size = string.match(call('HGET', open, day) or '', '(%S+) (%S+)')
  if not id then
    -- With the time, so that a ledger that was restored from a backup gives no id twice.
    id, size = string.format('%s-%.0f-%d', day, now, call('INCR', key('usage_seq'))), 0
    call('RPUSH', key('usage_segments', tenant), id)
  end
  local rows, row = key('usage_rows', tenant, id), string.format('%d %s', hour, work)
  local before = call('HGET', rows, row)
  call('HSET', rows, row, plus_amounts(before, amounts, AMOUNT.runs))
  if before then return end
  size = size + #row + ROW_BYTES
  if size < SEGMENT_BYTES then call('HSET', open, day, string.format('%s %d', id, size)) else call('HDEL', open, day) end
end

-- The bytes of the segments that wait for the store. Today's and yesterday's may be open, and do not count.
local function usage_backlog(tenant) return math.max(call('LLEN', key('usage_segments', tenant)) - 2, 0) * SEGMENT_BYTES end

-- Share the amounts among the hours between two times. The shares are whole, and add up exactly.
local function add_to_hours(tenant, work, amounts, from, to)
  local first, last, given = math.floor(math.min(from, to) / HOUR), math.floor(to / HOUR), {}
  for hour = first, last do
    local part, share, any = hour == last and 1 or ((hour + 1) * HOUR - from) / (to - from), {}, false
    for i = 1, AMOUNT.runs do
      local so_far = math.floor((amounts[i] or 0) * part)
      share[i], given[i] = so_far - (given[i] or 0), so_far
      any = any or share[i] > 0
    end
    if any then add_to_row(tenant, hour, work, share) end
  end
end

-- For the status of a job, while it has a record. That of a graded job shows its grader's usage too.
local function add_to_record(id, amounts)
  local exists, used, graded = unpack(call('HMGET', key('job', id), 'id', 'used', 'grades'))
  if not exists then return end
  used = plus_amounts(used, amounts, AMOUNT.peak)
  call('HSET', key('job', id), 'used', used)
  if graded and call('EXISTS', key('job', graded)) == 1 then call('HSET', key('job', graded), 'grade_used', used) end
end

-- Count one amount for a job, now. Returns its `work`, or nil if it has no record.
local function add_for_job(job, place, amount)
  local summary = call('HGET', key('job', job.id), 'summary')
  if not summary then return nil end
  summary = cjson.decode(summary)
  local work, amounts = cjson.encode({summary.template, summary.labels}), {[place] = amount}
  add_to_hours(job.tenant, work, amounts, now, now)
  add_to_record(job.id, amounts)
  return work
end

-- A meter has what one run has reported so far. It needs no record of the job, and outlasts the attempt's token.
local function open_meter(job, token)
  local meter = key('meter', job.id, token)
  call('HSET', meter, 'tenant', job.tenant, 'work', add_for_job(job, AMOUNT.runs, 1), 'at', now)
  call('PEXPIRE', meter, METER_LASTS)
end

-- `total` is of all the job's logs and artifacts. It falls for a while when a resumed job opens its log again.
local function meter_output(job, total)
  local more = total - (call('HGET', job.key, 'metered_output') or 0)
  if more <= 0 then return end
  call('HSET', job.key, 'metered_output', total)
  add_for_job(job, AMOUNT.stored, more)
end

-- Returns a function that counts, for the job, the parts that its tenant has come to keep since this call.
local function watch_new_parts(job)
  local function bytes() return tonumber(call('HGET', key('tenant', job.tenant), 'snapshot_bytes') or 0) end
  local before = bytes()
  return function()
    if bytes() > before then add_for_job(job, AMOUNT.stored, bytes() - before) end
  end
end
