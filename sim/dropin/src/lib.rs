//! libibverbs' C interface on the simulator's NICs.
