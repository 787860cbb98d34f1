-- Those of these jobs that the ledger does not have for this tenant.
local absent = {}
for _, id in ipairs(args.ids) do
  if call('HGET', key('job', id), 'tenant') ~= args.tenant then absent[#absent + 1] = id end
end
return cjson.encode(absent)
