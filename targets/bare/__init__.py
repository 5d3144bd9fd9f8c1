"""A model as an object file and a header, which need no runtime, no heap, no threads and no libc."""
