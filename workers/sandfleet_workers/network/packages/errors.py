"""Why a request gets no package. The guest reads the message, so it never holds an upstream's address."""


class PackageError(Exception):
    """Trying again cannot help, and clients do not retry this status."""

    status = 424


class PackageDenied(PackageError):
    """A rule or a check forbids it. It goes into the job's result."""

    status = 403


class PackageMissing(PackageError):
    status = 404


class PackageUnavailable(PackageError):
    """A retry may work, and meanwhile an old index may be served."""

    status = 502
