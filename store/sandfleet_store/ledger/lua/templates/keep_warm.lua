-- Record how many VMs of a template a tenant keeps warm. Returns false if it has `most` others.
local field = args.tenant .. '/' .. args.name
if args.most and call('HEXISTS', key('warm'), field) == 0 then
  local others = 0
  for _, each in ipairs(call('HKEYS', key('warm'))) do
    if string.sub(each, 1, #args.tenant + 1) == args.tenant .. '/' then others = others + 1 end
  end
  if others >= args.most then return 'false' end
end
call('HSET', key('warm'), field, args.warmth)
return 'true'
