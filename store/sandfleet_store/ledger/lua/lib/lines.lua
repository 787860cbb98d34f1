-- The lines in which jobs wait for their group and for exclusive volumes. The first of a line has its turn until it ends.
-- A job joins its group's line when it is submitted, and those of all its volumes at once when it waits for nothing else.
-- So it only ever waits for jobs that came earlier, or that already hold all they need, and no wait is circular.

local function group_line(job) return job.group and key('group', job.tenant, job.group) end

local function volume_lines(job)
  local lines = {}
  for _, mount in ipairs(mounts_of(job)) do
    if mount.mode == 'exclusive' then lines[#lines + 1] = key('holders', job.tenant, mount.name) end
  end
  return lines
end

local function first_in(line) return call('ZRANGE', line, 0, 0)[1] end

-- A worker of an earlier release may have ended the first of a line, and left it there.
local function has_turn(job, line)
  local first = first_in(line)
  if first == job.id then return true end
  local id, finished = unpack(call('HMGET', key('job', first), 'id', 'finished'))
  if id and not finished then return false end
  call('ZREM', line, first)
  call('SADD', key('next_in_line'), first_in(line))
  return has_turn(job, line)
end

local function has_its_volumes(job)
  local lines, has_all = volume_lines(job), true
  local ticket = #lines > 0 and call('INCR', key('seq'))
  for _, line in ipairs(lines) do
    call('ZADD', line, 'NX', ticket, job.id)
    has_all = has_turn(job, line) and has_all
  end
  return has_all
end

-- Returns whether that gave another job its turn.
local function leave_lines(job)
  local lines, moved = volume_lines(job), false
  lines[#lines + 1] = group_line(job)
  for _, line in ipairs(lines) do
    local was_first = first_in(line) == job.id
    call('ZREM', line, job.id)
    local next_job = was_first and first_in(line)
    if next_job then moved = call('SADD', key('next_in_line'), next_job) end
  end
  return moved
end
