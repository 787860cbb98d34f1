"""The one way from a spec to a queued job or sandbox: resolve, pin, check policy, enqueue."""
