-- Return the first of these parts that is stored, or null, and keep it long enough to be used.
for _, name in ipairs(args.names) do
  local part = load_part(name)
  if part then
    if args.cached and not part.cached then
      part.cached = call('HSET', part.key, 'cached', 1)
      call('ZREM', key('parts'), name)
    end
    for _, pack in ipairs(args.check_packs and packs_of(part) or {}) do
      if call('HEXISTS', key('part', pack), 'damaged') == 1 then part.damaged = call('HSET', part.key, 'damaged', 1) end
    end
    touch_part(part)
    return cjson.encode({
      name = name, object = part.object, is_list = call('HEXISTS', part.key, 'packs') == 1,
      shared = part.shared ~= nil, payer = part.payer, damaged = part.damaged ~= nil,
    })
  end
end
