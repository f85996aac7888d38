"""A quick look at a stream: it runs in this process, and consumes and commits nothing."""
