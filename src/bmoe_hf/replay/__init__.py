"""Decoder layers that replay a trace of their forward pass on the CPU kernels.

On a CPU, Python and PyTorch's dispatcher take twice as long for a decoded token as the kernels do. So in inference a
layer traces its operations once, and then runs them in one call. If a call has arguments that replay does not handle,
or any code could observe the difference, the layer's own forward runs.

| Module | Purpose |
|---|---|
| `step` | Runs a decoding step of `generate` through all layers and the head in one call |
| `step_cache` | Stores a step's trace and invalidates it |
| `step_tracing` | Records the operations around the layers, and joins them with the layers' traces |
| `step_modules` | Finds the embeddings and the layers of a model |
| `layer` | Intercepts a layer's call, validates its inputs and runs the trace |
| `attention` | Runs a trace with the call's cache and mask |
| `trace_cache` | Stores a layer's trace and invalidates it |
| `tracing` | Records a trace |
| `sinks` | Finds and checks the attention function of a layer with attention sinks |
| `expansion` | Expands and stores the keys and values of latent attention |
| `scope` | Marks a sequence of calls, such as one `generate`, in which checks can be skipped |
| `eligibility` | Decides which modules, hooks and modes allow replay |
| `arguments` | Lists the keyword arguments that replay handles |
| `generation` | Selects the dtype of the cache that `generate` creates |
| `kv_cache` | KV cache layers that the kernels append to in place |
"""
