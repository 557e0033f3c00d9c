from functools import partial

import jax

# For code that a test runs once or twice, optimising would take far longer than running.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
