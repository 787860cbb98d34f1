-- Remember for `keep` the part that holds what a build's step changed.
local name = key('step', args.tenant, args.step)
call('SET', name, args.part, 'PX', args.keep)
count_step(args.tenant, name)
