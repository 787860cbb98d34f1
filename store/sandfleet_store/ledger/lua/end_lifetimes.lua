-- Destroy the sandboxes whose lifetime is over.
for _, id in ipairs(due('deadlines', 1000)) do
  call('ZREM', key('deadlines'), id)
  cancel(load_job(id), 'its lifetime ended')
end
return 'null'
