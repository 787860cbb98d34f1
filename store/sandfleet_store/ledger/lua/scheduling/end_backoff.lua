-- Let jobs whose delay or pause is over into their lanes, at their first place.
for _, id in ipairs(due('backoff', 1000)) do
  call('ZREM', key('backoff'), id)
  call('HDEL', key('job', id), 'not_before')
  admit(load_job(id))
end
