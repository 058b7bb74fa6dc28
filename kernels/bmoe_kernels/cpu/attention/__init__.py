"""Softmax attention over a KV cache. All arithmetic is in float32, and a key head's queries share each pass over it.

| Module | Purpose |
|---|---|
| `cache_view` | Describes a cache's tensors and a mask to the kernel |
| `kernel` | Appends the new tokens, and divides the work between threads |
| `decode` | A few queries, with a head's features across the vector lanes |
| `prefill` | Many queries, which lie across the vector lanes |
| `operands` | The kernel's arguments, and the addressing and formats of cached rows |

A result depends neither on the number of threads nor on the other sequences in the batch.
"""
