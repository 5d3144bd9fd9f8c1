"""A model as a JavaScript module with WebAssembly inside, for browsers and Node."""
