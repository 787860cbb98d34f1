-- A worker could not read this copy of a part or pack. A pack's chunks count as missing for all that is stored from now on.
local pack = load_part(args.name)
if pack and pack.object == args.object then
  call('HSET', pack.key, 'damaged', 1)
  unindex(pack)
end
