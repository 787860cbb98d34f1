-- Put jobs whose pause is over back in their lanes, at their first place.
for _, id in ipairs(due('backoff', 1000)) do
  call('ZREM', key('backoff'), id)
  call('HDEL', key('job', id), 'not_before')
  enter_lane(load_job(id))
end
