-- Drop unused uploads, long-gone workers and old marks, and return the objects that are to be deleted.
for _, upload in ipairs(call('ZRANGEBYSCORE', key('uploads'), '-inf', now - args.keep_uploads, 'LIMIT', 0, 500)) do
  local found = hash(key('upload', upload))
  call('ZREM', key('uploads'), upload)  -- one that is in use comes back when its job ends
  if tonumber(found.users) == 0 then discard(key('upload', upload), found.object) end
end
for _, name in ipairs(call('ZRANGEBYSCORE', key('offline'), '-inf', now - args.keep_workers, 'LIMIT', 0, 500)) do
  call('ZREM', key('offline'), name)
  call('SREM', key('workers'), name)
  local queue = args.queues .. name
  call('DEL', key('worker', name), queue, '_kombu.binding.' .. queue, '_kombu.binding_permanent.' .. queue)
end
call('ZREMRANGEBYRANK', key('marks'), 0, -KEPT_MARKS - 1)
return cjson.encode(due('garbage', 500))
