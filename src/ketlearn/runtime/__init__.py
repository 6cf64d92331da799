"""Support for compiled code: JIT compilation, SIMD vectors, threads, memory limits, random streams and clusters."""
