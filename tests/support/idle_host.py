"""Run a worker that primes as on an idle host, though other tests keep this one busy."""

import sys

PREFIX = (sys.executable, "-P", __file__)

if __name__ == "__main__":
    from sandfleet_cli.main import main
    from sandfleet_workers.host import idle_cpus
    from sandfleet_workers.jail import cgroups

    idle_cpus._SPARE, cgroups.BACKGROUND = 0, 1
    sys.argv = ["sandfleet", *sys.argv[sys.argv.index("worker") :]]
    main()
