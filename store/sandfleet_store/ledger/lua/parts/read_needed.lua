-- Of these parts and packs, the ones that a worker may still be asked for.
local needed = {}
for _, name in ipairs(args.names) do
  local part = load_part(name)
  if part and (part.shared or part.cached or tonumber(part.users) > 0) then needed[#needed + 1] = name end
end
return cjson.encode(needed)
