"""From a user's source, options and headers to what a driver's compiler is given."""
