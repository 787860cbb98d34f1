-- Make all these builds the current ones of their keys, or none if a part has been collected meanwhile.
-- Without `replace`, a key that has a sound one keeps it.
for _, new in ipairs(args.builds) do
  for _, name in ipairs(new.parts) do
    if not load_part(name) then return 'false' end
  end
end

local function current(of)
  for _, text in ipairs(call('HVALS', key('shared_builds'))) do
    local build = cjson.decode(text)
    if build.key == of and not build.replaced then return build end
  end
end

local function save(build)
  call('HSET', key('shared_builds'), build.id, cjson.encode(build))
  call('ZADD', key('shared_builds_used'), now, build.id)
end

for _, new in ipairs(args.builds) do
  local old = current(new.key)
  if not old or old.damaged or (args.replace and old.digest ~= new.digest) then
    if old then
      old.replaced = now
      save(old)
    end
    new.id, new.format = tostring(call('INCR', key('shared_builds_revision'))), args.format
    for _, name in ipairs(new.parts) do use_part(load_part(name), '', 1) end
    save(new)
  end
  call('ZREM', key('shared_builds_wanted'), new.key)
end
return 'true'
