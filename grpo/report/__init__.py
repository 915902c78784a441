"""One page, with its tables and figures as files beside it."""
