"""The HTTP server of `mxla serve`. Only this package needs the dependencies of `mxla[serve]`."""
