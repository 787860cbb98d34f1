"""The one build of the kit and of each stock template that all workers of a fleet use."""
