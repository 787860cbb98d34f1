-- Record the new versions of an attempt's volumes, whose parts are all stored. They become the present ones together with
-- its result or its freeze. Returns 'missing' if a part was collected meanwhile. With `failure`, note why there are no newer ones.
local job = fenced_job()
if not job then return '"fenced"' end
if args.failure then
  call('HSET', job.key, 'unsaved', args.failure)
  return '"staged"'
end
for _, version in pairs(args.versions) do
  for _, name in ipairs(version.parts) do
    if call('EXISTS', key('part', name)) == 0 then return '"missing"' end
  end
end

local staged, meter_new_parts = {}, watch_new_parts(job)
for name, version in pairs(args.versions) do
  local record = key('snapshot', version.id)
  if call('EXISTS', record) == 0 then
    for _, part in ipairs(version.parts) do use_part(load_part(part), job.tenant, 1) end
    call('HSET', record, 'format', args.format, 'id', version.id, 'tenant', job.tenant, 'volume', name, 'hidden', 1,
      'parts', cjson.encode(version.parts), 'document', version.document, 'created', now, 'expires', now)
  end
  call('HINCRBY', record, 'holds', 1)
  count_snapshot(version.id)
  staged[name] = version.id
end
meter_new_parts()
release_versions(job, 'staged')
call('HSET', job.key, 'staged', cjson.encode(staged))
if call('HEXISTS', job.key, 'unsaved') == 1 then call('HSET', job.key, 'unsaved', '') end
return '"staged"'
