-- Return the object of each of these parts and packs that is stored, and keep it long enough to be used.
local objects = {}
for _, name in ipairs(args.names) do
  local part = load_part(name)
  if part then
    touch_part(part)
    objects[name] = part.object
  end
end
return next(objects) and cjson.encode(objects) or '{}'
