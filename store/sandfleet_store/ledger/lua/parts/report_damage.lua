-- This copy of a part or pack could not be read. A pack's chunks count as missing for all that is stored from now on.
local pack = load_part(args.name)
if pack and pack.object == args.object then
  if args.missing then call('HSETNX', pack.key, 'damaged', 'missing') else call('HSET', pack.key, 'damaged', 1) end
  unindex(pack)
end
