//! Links shared max-min fairly between flows.
